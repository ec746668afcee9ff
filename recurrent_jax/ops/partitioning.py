"""Keeps a dense op's batch and heads split over `Auto` mesh axes, under plain `jax.jit`.

XLA cannot split a kernel, and would gather its operands. With `custom_partitioning` it asks
instead, once it knows their shardings, and each device runs the kernels on its own part.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

import pallas_kernels
from pallas_kernels.common.backends import Implementation
from recurrent_jax.ops.dims import Dims, present
from recurrent_jax.ops.mesh_axes import (
    Rule,
    axes_of,
    choose_axes,
    prime_mesh,
    sharding_rule,
    sizes_of,
    warn_of_gathers,
)


def may_be_split(arrays: Any, *, seen: bool = False) -> bool:
    """Whether XLA could partition the code being traced, and can call back as it does.

    Inside `shard_map` the code's author has partitioned it. JAX lowers no callback for a mesh that
    names no device, or for several meshes.

    Args:
        seen: Whether a mesh must show already. Otherwise `in_shardings` may yet bring one.
    """
    context = jax.sharding.get_abstract_mesh()
    meshes = [context, *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))]
    large = {mesh for mesh in meshes if mesh.size > 1}
    shapes = {mesh.shape_tuple for mesh in large}
    if context.manual_axes or len(shapes) > 1 or any(x.abstract_device is None for x in large):
        return False
    return bool(large) or (not seen and jax.device_count() > 1)


def partitioned(name: str, function: Implementation, dims: Dims, key: object) -> Implementation:
    """Has each device run `function` on its part of the arrays, also of an axis that is mapped.

    Args:
        name: The op's, for warnings.
        function: It needs a rule for `vmap`.
        key: All that `function` depends on beside the library's code, in its `repr`.
    """
    wrapped = jax.custom_batching.custom_vmap(_partitioned(name, function, dims, key))

    @wrapped.def_vmap
    def rule(_: int, mapped: Any, *arrays: Any) -> tuple[Any, Any]:
        flags, own = tuple(mapped), present(dims.arrays, arrays)
        extra = _new_axis(own)
        wider = Dims(
            jax.tree.map(lambda flag, names: extra * flag + names, flags, own),
            jax.tree.map(lambda names: extra + names, dims.results),
        )
        axes = [0 if flag else None for flag in jax.tree.leaves(flags)]

        def each(*arrays: Any) -> Any:
            leaves, structure = jax.tree.flatten(arrays)
            return jax.vmap(lambda *x: function(*jax.tree.unflatten(structure, x)), axes)(*leaves)

        results = partitioned(name, each, wider, key)(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def _partitioned(name: str, function: Implementation, dims: Dims, key: object) -> Implementation:
    def call(*arrays: Any) -> Any:
        leaves, structure = jax.tree.flatten(arrays)
        context = _tracing_context()

        @jax.jit  # Its constants stay inside, as `custom_partitioning` needs.
        def flat(_: Any, *leaves: Any) -> Any:
            return function(*jax.tree.unflatten(structure, leaves))

        # The program does not hold the kernels until it is partitioned. This constant keeps apart
        # those that JAX's persistent cache would otherwise take for the same.
        described = repr((key, structure, dims, _source_digest()))
        digest = np.frombuffer(hashlib.sha256(described.encode()).digest(), np.int32)
        with jax.disable_jit(False):
            shapes = flat.eval_shape(digest, *leaves)
        inputs = ["digest", *jax.tree.leaves(present(dims.arrays, arrays))]
        outputs = jax.tree.leaves(present(dims.results, shapes))
        sizes = sizes_of(inputs, [digest, *leaves])

        def partition(mesh: Mesh, operands: Any, _: Any) -> Any:
            mesh = prime_mesh(mesh, operands[0].sharding)
            given = [axes_of(x, mesh) for x in operands]
            chosen = choose_axes(inputs, given, sizes, mesh)
            warn_of_gathers(name, inputs, given, chosen)

            def sharding(names: str) -> NamedSharding:
                return NamedSharding(mesh, PartitionSpec(*map(chosen.get, names.split())))

            def total(names: str, x: Any) -> Any:
                """Sums the cotangents of a KV head or group that several devices have read."""
                own = {axis for dim in names.split() for axis in chosen.get(dim, ())}
                copies = sorted(set().union(*chosen.values()) - own)
                return lax.psum(x, tuple(copies)) if copies else x

            def run(*parts: Any) -> list[Any]:
                with context(), jax.disable_jit(False):
                    return list(map(total, outputs, jax.tree.leaves(flat(*parts))))

            return mesh, run, list(map(sharding, outputs)), tuple(map(sharding, inputs))

        def whole(*leaves: Any) -> list[Any]:
            return jax.tree.leaves(flat(*leaves))

        split = _traced(whole, partition, sharding_rule(inputs, outputs, sizes), digest, *leaves)
        results = _ON_MESH.bind(digest, *leaves, whole=whole, split=split)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def watched(name: str, arrays: Any, dims: Any, **sizes: int) -> Any:
    """Returns `arrays`, and warns as the program compiles if their split would be gathered.

    It is for code in `jax.numpy`, which XLA partitions by itself. `sizes` are any that the arrays
    do not show.
    """
    names = present(dims, arrays)
    known = tuple((sizes_of(*map(jax.tree.leaves, (names, arrays))) | sizes).items())
    return jax.tree.map(
        lambda x, own: _watch(x, name, own, known)[0] if "batch" in own else x, arrays, names
    )


def _watch(x: Any, op: str, names: str, sizes: tuple[Any, ...]) -> Any:
    def partition(mesh: Mesh, operands: Any, _: Any) -> Any:
        sharding = operands[0].sharding
        mesh = prime_mesh(mesh, sharding)
        given = [axes_of(operands[0], mesh)]
        chosen = choose_axes([names], given, sizes_of([names], operands) | dict(sizes), mesh)
        warn_of_gathers(op, [names], given, chosen)
        return mesh, _unchanged, [sharding], (sharding,)

    split = _traced(_unchanged, partition, Rule(f"{names} -> {names}", {}), x)
    return _WATCH.bind(x, whole=_unchanged, split=split, op=op, names=names, sizes=sizes)


def _unchanged(x: Any, **_: Any) -> list[Any]:
    return [x]


def _watch_mapped(arrays: Any, axes: Any, *, op: str, names: str, sizes: Any, **_: Any) -> Any:
    wider = names.split()
    wider.insert(axes[0], _new_axis(names).strip())
    return _watch(arrays[0], op, " ".join(wider), sizes), axes


def _tracing_context() -> Callable[[], Any]:
    """Captures what names the device, since XLA has the kernels traced again as it compiles."""
    named = jax.sharding.get_abstract_mesh().abstract_device
    default = jax.config.values["jax_default_device"]

    @contextlib.contextmanager
    def context() -> Any:
        mesh = AbstractMesh((), (), abstract_device=named)
        with jax.sharding.use_abstract_mesh(mesh), jax.default_device(default):
            yield

    return context


def _traced(whole: Callable[..., Any], partition: Any, rule: Rule, *leaves: Any) -> Any:
    split = custom_partitioning(whole)
    split.def_partition(
        partition,
        # Only XLA's older partitioner asks this. `partition` decides, whatever the answer.
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        decode_shardings=False,
        sharding_rule=rule.text,
        **rule.sizes,
    )
    with jax.disable_jit(False):
        return jax.make_jaxpr(split)(*leaves)


@functools.cache
def _source_digest() -> str:
    packages = Path(pallas_kernels.__file__).parent, Path(__file__).parents[1]
    files = sorted(path for package in packages for path in package.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _new_axis(dims: Any) -> str:
    """Names a mapped axis, with a space after it. Nested maps each get another name."""
    return f"axis_of_{sum(map(len, jax.tree.leaves(dims)))} "


def _lower(context: Any, *operands: Any, whole: Any, split: Any, **_: Any) -> Any:
    """An exported program cannot call back into Python, and nor can one without devices."""
    module = context.module_context
    is_bound = getattr(module.axis_context, "device_assignment", None)
    can_ask = is_bound and not module.lowering_parameters.for_export
    return mlir.lower_fun(jaxpr_as_fun(split) if can_ask else whole)(context, *operands)


_ON_MESH = Primitive("on_mesh")
_ON_MESH.multiple_results = True
_ON_MESH.def_impl(lambda *operands, whole, split: whole(*operands))
_ON_MESH.def_abstract_eval(lambda *operands, whole, split: split.out_avals)
mlir.register_lowering(_ON_MESH, _lower)

# An identity, which tangents and cotangents pass by.
_WATCH = Primitive("watch_shardings")
_WATCH.multiple_results = True
_WATCH.def_impl(_unchanged)
_WATCH.def_abstract_eval(_unchanged)
mlir.register_lowering(_WATCH, _lower)
batching.primitive_batchers[_WATCH] = _watch_mapped
ad.primitive_jvps[_WATCH] = lambda x, tangents, **own: (_WATCH.bind(*x, **own), tangents)
ad.primitive_transposes[_WATCH] = lambda cotangents, _, **__: cotangents
