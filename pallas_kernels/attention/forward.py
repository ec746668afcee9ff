"""Shares the requests of an attention call among the forward kernels."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels.attention.bias import with_bias_operands
from pallas_kernels.attention.call import AttentionCall, Outputs, Tiling
from pallas_kernels.attention.decode import MAX_REQUESTS, decode
from pallas_kernels.attention.inputs import AttentionInputs, Mask
from pallas_kernels.attention.prefill import prefill
from pallas_kernels.attention.results import write_padding
from pallas_kernels.attention.tuning import choose_passes, choose_tiling
from pallas_kernels.attention.two_pass import two_pass
from pallas_kernels.batch.selection import Selection
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.triton_lib.launch import launch

# A prefill kernel writes the rows of the requests that have at least so many queries. If it has to
# allocate the outputs, it also writes their padding.
Prefill: TypeAlias = Callable[[AttentionCall, AttentionInputs, Batch, Outputs, int], Outputs]

_PADDING_PROGRAMS_PER_SM = 8


def attention(
    inputs: AttentionInputs, batch: Batch, *, mask: Mask, scale: float, with_lse: bool
) -> tuple[Float[Array, "tokens heads v_dim"], Float[Array, "heads tokens"] | None]:
    """Runs attention on the Triton kernels alone. Returns the output, and the LSE or None."""
    call = AttentionCall.of(inputs, mask, scale)
    if not with_lse and (passes := choose_passes(call, batch)):
        return _unflattened(call, two_pass(call, passes, _operands(call, inputs), batch))
    return prefill_and_decode(
        triton_prefill, call, inputs, batch, with_lse, splits_keys(call, inputs, batch)
    )


def prefill_and_decode(
    prefill: Prefill,
    call: AttentionCall,
    inputs: AttentionInputs,
    batch: Batch,
    with_lse: bool,
    splits: bool,
) -> tuple[Array, Array | None]:
    """Gives one-query requests to `decode` if the call `splits` keys, and the rest to `prefill`."""
    outputs = call.outputs(with_lse)
    if batch.longest > 1 or not splits:
        shortest = 2 if splits else 1
        outputs = prefill(call, inputs, batch, outputs, shortest)
    if splits:
        outputs = decode(call, _tiling(call, 1), _operands(call, inputs), batch, outputs)
    return _unflattened(call, outputs)


def attention_into(
    prefill: Prefill, out: Array, inputs: AttentionInputs, batch: Batch, *, mask: Mask, scale: float
) -> Array:
    """Writes the rows of a batch of packed keys into `out`, in place, and leaves the others."""
    call = AttentionCall.of(inputs, mask, scale)
    outputs = prefill(call, inputs, batch, Outputs(out.reshape(-1, call.v_dim), None), 1)
    return jnp.reshape(outputs.out, out.shape)


def blank_output(inputs: AttentionInputs, batch: Batch) -> Float[Array, "tokens heads v_dim"]:
    """Allocates an output for `attention_into`, and zeroes only its padding rows."""
    call = sizes(inputs)
    programs = _PADDING_PROGRAMS_PER_SM * current_device().sm_count

    def kernel(program: Array, batch: Batch, outputs: Outputs) -> None:
        write_padding(call, outputs, batch, program, programs)

    results = launch(
        kernel,
        name="attention_padding",
        inputs={"batch": batch},
        outputs={"outputs": call.outputs()},
        programs=programs,
        warps=4,
    )
    return jnp.reshape(results["outputs"].out, (call.tokens, call.heads, call.v_dim))


def splits_keys(call: AttentionCall, inputs: AttentionInputs, batch: Batch) -> bool:
    """Whether one-query requests should go to `decode`: where keys can far outnumber queries."""
    if isinstance(batch, Selection):  # Its requests are alike, so enough of them fill the GPU.
        tiles = call.tokens * -(-call.group // _tiling(call, 1).rows)
        return 2 * tiles <= current_device().sm_count
    has_history = batch.page_size > 0 or len(inputs.k) > call.tokens
    return has_history and batch.requests <= MAX_REQUESTS


def triton_prefill(
    call: AttentionCall, inputs: AttentionInputs, batch: Batch, outputs: Outputs, shortest: int
) -> Outputs:
    """Runs the Triton kernel as a `Prefill`."""
    tiling = _tiling(call, batch.longest)
    return prefill(call, tiling, _operands(call, inputs), batch, outputs, shortest)


def _unflattened(call: AttentionCall, outputs: Outputs) -> tuple[Array, Array | None]:
    lse = None if outputs.lse is None else outputs.lse.reshape(call.heads, call.tokens)
    return outputs.out.reshape(call.tokens, call.heads, call.v_dim), lse


def _tiling(call: AttentionCall, longest: int) -> Tiling:
    tiling = choose_tiling(call, longest)
    assert tiling is not None, "`backends.obstacle` refuses such a call"
    return tiling


def sizes(inputs: AttentionInputs) -> AttentionCall:
    """Describes a call without its mask and scale. A dense call's batch and time are merged."""
    rows: dict[str, Any] = {
        name: jax.ShapeDtypeStruct((math.prod(x.shape[:-2]), *x.shape[-2:]), x.dtype)
        for name, x in (("q", inputs.q), ("k", inputs.k))
    }
    return AttentionCall.of(
        dataclasses.replace(inputs, **rows), Mask(behind=None, ahead=None), scale=1.0
    )


def _operands(call: AttentionCall, inputs: AttentionInputs) -> AttentionInputs:
    """Lays the inputs out for the Triton kernels, with a row of `q` for each (token, head)."""
    rows = dataclasses.replace(inputs, q=inputs.q.reshape(-1, call.qk_dim))
    return with_bias_operands(call, rows)
