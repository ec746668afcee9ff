"""Picks the kernels for an attention call."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels import fp8
from pallas_kernels.attention.bias import with_bias_operands
from pallas_kernels.attention.call import Attention, Outputs, Tiling
from pallas_kernels.attention.core import write_padding
from pallas_kernels.attention.decode import MAX_REQUESTS, decode
from pallas_kernels.attention.prefill import prefill
from pallas_kernels.attention.problem import Inputs, Mask
from pallas_kernels.attention.tuning import choose_passes, choose_tiling
from pallas_kernels.attention.two_pass import two_pass
from pallas_kernels.batch import Batch
from pallas_kernels.device import current_device
from pallas_kernels.launch import launch
from pallas_kernels.mla.selection import Selection

MAX_DIM, MAX_RANK = 512, 1024
_PADDING_PROGRAMS_PER_CORE = 8


def obstacle(inputs: Inputs, batch: Batch | None = None) -> str | None:
    """Why the kernels cannot take these operands, if they cannot."""
    call = sizes(inputs)
    if call.latent and call.v_dim > MAX_RANK:
        return f"the latent rank is {call.v_dim}, and the kernel takes {MAX_RANK}"
    widest = call.qk_dim - call.v_dim if call.latent else max(call.qk_dim, call.v_dim)
    if widest > MAX_DIM:
        return f"the head size is {widest}, and the kernel takes {MAX_DIM}"
    if (rows := call.tokens * call.heads) >= 2**31:
        return f"q has {rows} tokens × heads, and the kernel takes fewer than 2³¹"
    if choose_tiling(call, call.tokens if batch is None else batch.longest) is None:
        return f"no tile of these sizes fits in the shared memory of {current_device().kind}"
    return fp8.obstacle(inputs.k, inputs.v)


def hopper_obstacle(inputs: Inputs, batch: Batch | None = None, **_: Any) -> str | None:
    """The same for the Mosaic kernel."""
    from pallas_kernels.hopper.attention import kernel

    page_size = 0 if batch is None else batch.page_size
    return kernel.obstacle(sizes(inputs), inputs, page_size) or obstacle(inputs, batch)


def hopper_is_faster(inputs: Inputs, batch: Batch | None = None, **_: Any) -> bool:
    """Its tiles have 128 rows, and it never splits a request's keys."""
    longest = inputs.q.shape[-3] if batch is None else batch.longest
    return longest > 1 and longest * inputs.q.shape[-2] // inputs.k.shape[-2] > 64


def attention(
    inputs: Inputs, batch: Batch, *, mask: Mask, scale: float, with_lse: bool, hopper: bool = False
) -> tuple[Float[Array, "tokens heads v_dim"], Float[Array, "heads tokens"] | None]:
    """With `hopper`, the Mosaic kernel takes all requests but those whose keys are split."""
    call = Attention.of(inputs, mask, scale)
    outputs = call.outputs(with_lse)
    if not with_lse and (passes := choose_passes(call, batch)):
        outputs = two_pass(call, passes, _operands(call, inputs), batch)
    else:
        decodes = _splits_keys(call, inputs, batch)
        if hopper:
            decodes &= batch.longest > 1
        if batch.longest > 1 or not decodes:
            outputs = _prefill(call, inputs, batch, outputs, 1 + decodes, hopper)
        if decodes:
            outputs = decode(call, _tiling(call, 1), _operands(call, inputs), batch, outputs)
    lse = outputs.lse.reshape(call.heads, call.tokens) if with_lse else None
    return outputs.out.reshape(call.tokens, call.heads, call.v_dim), lse


def attention_into(
    out: Array, inputs: Inputs, batch: Batch, *, mask: Mask, scale: float, hopper: bool = False
) -> Array:
    """Writes the rows of a batch of packed keys into `out`, in place, and leaves the others."""
    call = Attention.of(inputs, mask, scale)
    outputs = _prefill(call, inputs, batch, Outputs(out.reshape(-1, call.v_dim), None), 1, hopper)
    return jnp.reshape(outputs.out, out.shape)


def blank_output(inputs: Inputs, batch: Batch) -> Float[Array, "tokens heads v_dim"]:
    """An output for `attention_into`. Its padding rows are zero, and the others are not written."""
    call = sizes(inputs)
    programs = _PADDING_PROGRAMS_PER_CORE * current_device().cores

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


def _splits_keys(call: Attention, inputs: Inputs, batch: Batch) -> bool:
    """Where keys can far outnumber queries, one-query requests get the kernel that splits keys."""
    if isinstance(batch, Selection):  # Its requests are alike, so enough of them fill the GPU.
        tiles = call.tokens * -(-call.group // _tiling(call, 1).rows)
        return 2 * tiles <= current_device().cores
    return (batch.page_size > 0 or len(inputs.k) > call.tokens) and batch.requests <= MAX_REQUESTS


def _prefill(
    call: Attention, inputs: Inputs, batch: Batch, outputs: Outputs, shortest: int, hopper: bool
) -> Outputs:
    if hopper:
        from pallas_kernels.hopper.attention import kernel

        return kernel.prefill(call, inputs, batch, outputs, shortest)
    tiling = _tiling(call, batch.longest)
    return prefill(call, tiling, _operands(call, inputs), batch, outputs, shortest)


def _tiling(call: Attention, longest: int) -> Tiling:
    tiling = choose_tiling(call, longest)
    assert tiling is not None, "`obstacle` refuses such a call"
    return tiling


def sizes(inputs: Inputs) -> Attention:
    """The call without its mask and scale. A dense call's batch and time axes are merged."""
    rows: dict[str, Any] = {
        name: jax.ShapeDtypeStruct((math.prod(x.shape[:-2]), *x.shape[-2:]), x.dtype)
        for name, x in (("q", inputs.q), ("k", inputs.k))
    }
    return Attention.of(dataclasses.replace(inputs, **rows), Mask(None, None), 1.0)


def _operands(call: Attention, inputs: Inputs) -> Inputs:
    rows = dataclasses.replace(inputs, q=inputs.q.reshape(-1, call.qk_dim))
    return with_bias_operands(call, rows)
