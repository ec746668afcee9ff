"""Kernels under transforms, compiled for H100s without one."""

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import Mesh, NamedSharding

import recurrent_jax as rj
from benchmarks import offline
from tests.kernels.programs import ON_MOSAIC, WORKLOADS, allowed_copy, largest_copy, size
from tests.support import BF16, F32
from tests.transforms.meshes import collectives

pytestmark = [pytest.mark.transforms, pytest.mark.compiles, pytest.mark.slow]

ONE_OF_EACH_OP = {call.op.__name__: name for name, call in reversed(WORKLOADS.items())}
del ONE_OF_EACH_OP["train"]  # It has no pool.


def compile_on_two(fn, *args, specs, out_specs, donate=()):
    """`args` are one device's shapes. `shard_map` keeps its checks on."""
    mesh = Mesh(np.array(offline.devices(offline.H100, 2)), ("x",))

    def whole(spec, x):
        shape = [n * (1 + (i < len(spec) and spec[i] == "x")) for i, n in enumerate(x.shape)]
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=NamedSharding(mesh, spec))

    arrays = jax.tree.map(whole, jax.tree.broadcast(specs, args), args)
    sharded = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=out_specs)
    return jax.jit(sharded, donate_argnums=donate).lower(*arrays).compile()


@pytest.mark.parametrize("name", ONE_OF_EACH_OP.values())
def test_a_sharded_pool_is_updated_in_place_and_never_gathered(name):
    call = WORKLOADS[name]
    state, arrays = call.shapes()
    specs = P("x"), {key: P() if key in ("plan", "chunks") else P("x") for key in arrays}
    compiled = compile_on_two(
        call.function(), state, arrays, specs=specs, out_specs=P("x"), donate=0
    )
    assert ("mosaic_gpu" if name in ON_MOSAIC else "triton") in compiled.as_text()
    assert collectives(compiled) == []
    assert compiled.memory_analysis().alias_size_in_bytes == size(state)
    assert largest_copy(compiled) <= allowed_copy(name)


def shapes(*dims, dtype=BF16):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in dims]


@pytest.mark.parametrize("backend", ["pallas", "mosaic"])
def test_a_long_sequence_with_sharded_heads_trains_in_pieces(backend):
    def gradient(q, beta):
        return jax.grad(
            lambda q: rj.delta_rule(q, q, q, beta, beta, backend=backend)[0].astype(F32).sum()
        )(q)

    heads, args = P(None, None, "x"), shapes((1, 8192, 2, 128), (1, 8192, 2))
    compiled = compile_on_two(gradient, *args, specs=(heads, heads), out_specs=heads)
    assert "join_pieces" in compiled.as_text()
    assert collectives(compiled) == []


def test_a_cut_sequence_takes_the_kernels():
    def both(q, beta):
        A = -np.ones(32, F32)
        options = {"sequence_axis": "x", "backend": "pallas"}
        return rj.ssd(q, beta, A, q, q, **options), rj.delta_rule(q, q, q, q, beta, **options)

    cut, args = P(None, "x"), shapes((1, 4096, 32, 128), (1, 4096, 32))
    compiled = compile_on_two(both, *args, specs=(cut, cut), out_specs=((cut, P()),) * 2)
    assert all(kernel in compiled.as_text() for kernel in ("ssd_prefill", "delta_scan"))
    assert max(elements for _, elements in collectives(compiled)) <= 2 * 32 * 128 * 128  # In pairs.


@pytest.mark.parametrize("backend", ["pallas", "mosaic"])
def test_mapped_attention_is_one_launch(backend):
    mapped = jax.vmap(lambda q, k: rj.attention(q, k, k, backend=backend), (0, None))
    compiled, _ = offline.ptx_for(
        offline.H100, mapped, *shapes((3, 2, 520, 8, 64), (2, 520, 2, 64))
    )
    assert (
        compiled.as_text().count("custom-call(") - compiled.as_text().count("AllocateBuffer") == 1
    )
    assert " while(" not in compiled.as_text()
