"""Chooses the forward kernel of an attention call, and lays out its operands and results."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels.attention.bias import with_bias_operands
from pallas_kernels.attention.call import AttentionCall, Outputs
from pallas_kernels.attention.inputs import AttentionInputs, Mask
from pallas_kernels.attention.online import online
from pallas_kernels.attention.results import write_padding
from pallas_kernels.attention.tuning import choose_passes, choose_tiling
from pallas_kernels.attention.two_pass import two_pass
from pallas_kernels.batch.table import Batch
from pallas_kernels.common.device import current_device
from pallas_kernels.triton_lib.launch import launch

# A kernel writes the rows of a batch. If it allocates the outputs, it also writes their padding.
Kernel: TypeAlias = Callable[[AttentionCall, AttentionInputs, Batch, Outputs], Outputs]

_PADDING_PROGRAMS_PER_SM = 8


def attention(
    inputs: AttentionInputs, batch: Batch, *, mask: Mask, scale: float, with_lse: bool
) -> tuple[Float[Array, "tokens heads v_dim"], Float[Array, "heads tokens"] | None]:
    """Runs attention on the Triton kernels alone. Returns the output, and the LSE or None."""
    call = AttentionCall.of(inputs, mask, scale)
    if not with_lse and (passes := choose_passes(call, batch)):
        return _unflattened(call, two_pass(call, passes, _operands(call, inputs), batch))
    return _unflattened(call, triton_kernel(call, inputs, batch, call.outputs(with_lse)))


def attention_by(
    kernel: Kernel,
    inputs: AttentionInputs,
    batch: Batch,
    *,
    mask: Mask,
    scale: float,
    with_lse: bool,
) -> tuple[Array, Array | None]:
    """Does what `attention` does, with the given kernel."""
    call = AttentionCall.of(inputs, mask, scale)
    return _unflattened(call, kernel(call, inputs, batch, call.outputs(with_lse)))


def attention_into(
    kernel: Kernel, out: Array, inputs: AttentionInputs, batch: Batch, *, mask: Mask, scale: float
) -> Array:
    """Writes the rows of a batch of packed keys into `out`, in place, and leaves the others."""
    call = AttentionCall.of(inputs, mask, scale)
    outputs = kernel(call, inputs, batch, Outputs(out.reshape(-1, call.v_dim), None))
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


def triton_kernel(
    call: AttentionCall, inputs: AttentionInputs, batch: Batch, outputs: Outputs
) -> Outputs:
    """Runs the online softmax in Triton, as a `Kernel`."""
    tiling = choose_tiling(call, batch.longest)
    assert tiling is not None, "`backends.obstacle` refuses such a call"
    return online(call, tiling, _operands(call, inputs), batch, outputs)


def _unflattened(call: AttentionCall, outputs: Outputs) -> tuple[Array, Array | None]:
    lse = None if outputs.lse is None else outputs.lse.reshape(call.heads, call.tokens)
    return outputs.out.reshape(call.tokens, call.heads, call.v_dim), lse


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
