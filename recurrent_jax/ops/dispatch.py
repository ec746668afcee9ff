"""Chooses the backend of a call, runs it, and reports the choice."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp

from pallas_kernels.common import versions
from pallas_kernels.common.backends import Backends, Backward, Implementation
from pallas_kernels.common.device import current_device
from recurrent_jax.ops.checks import one_of
from recurrent_jax.ops.dims import Dims
from recurrent_jax.ops.eager import on_device_of
from recurrent_jax.ops.explicit import in_auto_mode, result_specs
from recurrent_jax.ops.fallback import ACCEPT, guarded_backward, unless_broken, warn_once
from recurrent_jax.ops.linear import with_transpose
from recurrent_jax.ops.partitioning import may_be_split, partitioned, watched
from recurrent_jax.ops.transforms import (
    usual_promotion,
    with_backward,
    with_derivatives,
    with_names,
    with_vmap,
    without_derivatives,
)
from recurrent_jax.ops.varying import unmarked, vary

Backend: TypeAlias = Literal["auto", "reference", "xla", "pallas", "triton", "mosaic"]

BACKENDS = get_args(Backend)
_PORTABLE = ("reference", "xla")
_LEAST_CAPABILITY, _HOPPER = 80, 90
_PREFIX = "recurrent_jax."


class Op:
    """An op on all its backends. Each takes pytrees of arrays by position, and options by keyword.

    Args:
        reference, xla: The op in `jax.numpy`, token by token and in chunks.
        kernels: Its other backends, from its family's `backends.py`.
        derivative: The formula through which the op is differentiated where it has no backward
            kernels, on every backend but `reference`. For an op that only serves, the name of the
            call to use instead.
        every_mode: Whether that formula also gives forward mode and higher derivatives where there
            are backward kernels. Otherwise those raise.
        dims: For a dense op, names the dimensions of a call's arrays. `vmap` then merges its axis
            into the batch, and a mesh can split the batch and the heads.
        splits_anywhere: Whether XLA can split the formulas along every dimension with no gather.
        names: Those of the results, for the policies of `jax.checkpoint`.
        complete: (results, *arrays, **options) → the same results, with any derivatives that the
            backward kernels leave out.
    """

    def __init__(
        self,
        name: str,
        reference: Implementation,
        xla: Implementation,
        kernels: Backends,
        *,
        derivative: Implementation | str,
        every_mode: bool = False,
        dims: Callable[..., Dims] | None = None,
        splits_anywhere: bool = False,
        names: tuple[str, ...] = (),
        complete: Implementation = lambda results, *_, **__: results,
    ) -> None:
        self._name, self._kernels = name, kernels
        self._implementations = {"reference": reference, "xla": xla}
        self._implementations |= {backend: x.run for backend, x in kernels.items()}
        self._derivative, self._dims, self._names = derivative, dims, names
        self._splits_anywhere, self._complete = splits_anywhere, complete
        self._every_mode = every_mode
        self._jitted = functools.lru_cache(maxsize=256)(self._jit)

    def __call__(self, backend: str, *arrays: Any, **options: Any) -> Any:
        one_of("backend", backend, BACKENDS)
        if backend == "reference" and any(x.dtype == jnp.float64 for x in jax.tree.leaves(arrays)):
            arrays = jax.tree.map(_in_float64, arrays)
        with on_device_of(arrays):
            if backend == "auto":
                return self._run_fastest(self._candidates(arrays, options), arrays, options)
            if reason := self._obstacle(backend, arrays, options):
                raise NotImplementedError(f"{self._name} cannot run on {backend!r}: {reason}")
            return self._run(backend, arrays, options, automatic=False)

    def _run(
        self, backend: str, arrays: tuple[Any, ...], options: Mapping[str, Any], *, automatic: bool
    ) -> Any:
        backward = self._backward(backend)
        unfused = backward.obstacle(*arrays, **options) if backward else None
        return self._jitted(backend, unfused, automatic and backend == "mosaic", **options)(*arrays)

    def _backward(self, backend: str) -> Backward | None:
        if backend in _PORTABLE or isinstance(self._derivative, str):
            return None
        return self._kernels[backend].backward

    def _candidates(self, arrays: tuple[Any, ...], options: Mapping[str, Any]) -> list[str]:
        """Lists the kernel backends that `auto` tries, in order."""
        if not current_device().is_nvidia:
            return []
        return sorted(
            self._kernels, key=lambda x: not self._kernels[x].is_preferred(*arrays, **options)
        )

    def _run_fastest(
        self,
        kernels: list[str],
        arrays: tuple[Any, ...],
        options: Mapping[str, Any],
        reasons: tuple[str, ...] = (),
    ) -> Any:
        """Runs the first of `kernels` that takes the call. `reasons` are those of earlier ones."""
        if not kernels:
            if reasons and (missing := versions.triton_failure()):
                warn_once(f"All ops run on 'xla', which is slower ({missing})", versions.INSTALL)
            elif reasons:
                why = "; ".join(reasons)
                warn_once(f"{self._name} runs on 'xla', which is slower ({why})", ACCEPT)
            return self._run("xla", arrays, options, automatic=True)
        backend, *others = kernels

        def pass_on(*reason: str) -> Any:
            return self._run_fastest(others, arrays, options, (*reasons, *reason))

        def attempt() -> tuple[str | None, Any]:
            if reason := self._obstacle(backend, arrays, options):
                return reason, None
            return None, self._run(backend, arrays, options, automatic=True)

        if backend == "mosaic":
            reason, results = unless_broken(self._name, attempt, lambda: (None, pass_on()))
        else:
            reason, results = attempt()
        return pass_on(f"{backend}: {reason}") if reason else results

    def _obstacle(
        self, backend: str, arrays: tuple[Any, ...], options: Mapping[str, Any]
    ) -> str | None:
        if backend in _PORTABLE:
            return None
        if backend not in self._implementations:
            known = sorted(self._implementations, key=BACKENDS.index)
            return f"it has only {', '.join(map(repr, known))}"
        device = current_device()
        if device.capability is None:
            if backend == "triton":
                return f"it needs an NVIDIA GPU, and the device is {device.kind}"
        elif backend == "mosaic" and device.capability != _HOPPER:
            return f"it needs a Hopper GPU, and the device is {device.kind}"
        elif device.capability < _LEAST_CAPABILITY:
            return f"it needs an Ampere GPU or newer, and the device is {device.kind}"
        elif missing := versions.triton_failure():  # Mosaic's kernels leave some steps to Triton's.
            return f"{missing}. {versions.INSTALL}"
        if backend != "mosaic":
            return self._kernels[backend].obstacle(*arrays, **options)
        reason = versions.mosaic_failure() or self._kernels[backend].obstacle(*arrays, **options)
        return reason if reason or device.is_nvidia else versions.mosaic_interpreter_failure()

    def _jit(
        self, backend: str, unfused: str | None, guarded: bool, **options: Any
    ) -> Implementation:
        """Builds a jitted function whose name records the choice, in jaxprs and in profiles.

        Args:
            unfused: Why the backend's backward kernels cannot take the call, if they cannot.
            guarded: Whether a gradient gives way to `pallas` if Mosaic's kernels do not build.
        """

        def transformed(dims: Dims | None, *arrays: Any) -> Any:
            is_split = dims is not None and may_be_split(arrays, seen=backend in _PORTABLE)
            if dims and is_split and backend in _PORTABLE and not self._splits_anywhere:
                arrays = watched(self._name, arrays, dims.arrays)
            # Mosaic's interpreter calls back into Python, which a partitioned program cannot.
            is_split &= backend == "pallas" or (
                backend not in _PORTABLE and current_device().is_nvidia
            )
            return self._with_rules(backend, unfused, guarded, options, dims, is_split)(*arrays)

        def call(*arrays: Any) -> Any:
            dims = self._dims(*arrays) if self._dims else None
            specs = result_specs(dims, arrays) if dims else jax.P()
            with usual_promotion():
                run = functools.partial(transformed, dims)
                return in_auto_mode(run, specs, *vary(arrays, like=arrays))

        call.__name__ = call.__qualname__ = f"{_PREFIX}{self._name}.{backend}"
        return jax.jit(call)

    def _with_rules(
        self,
        backend: str,
        unfused: str | None,
        guarded: bool,
        options: Mapping[str, Any],
        dims: Dims | None,
        is_split: bool,
    ) -> Implementation:
        """Gives a backend its rules for meshes, then for `vmap`, and then for derivatives."""
        implementation = self._implementations[backend]

        def bound(function: Implementation, *arrays: Any) -> Any:
            operands = arrays if backend in _PORTABLE else unmarked(arrays)
            with usual_promotion():  # A derivative's rule is traced after the call has returned.
                return vary(function(*operands, **options), like=arrays)

        def formula(derivative: Any, *arrays: Any) -> Any:
            if unfused and current_device().is_nvidia:
                problem = f"{self._name} is differentiated on 'xla', which is slower ({unfused})"
                warn_once(problem, ACCEPT)
            return derivative(*arrays, **options)

        def mappable(function: Implementation, part: str = "") -> Implementation:
            kernel: Implementation = functools.partial(bound, function)
            own = getattr(dims, part) if dims and part else dims

            def fits(*merged: Any) -> bool:
                return not self._obstacle(
                    backend, merged[0] if part == "backward" else merged, options
                )

            kernel = with_vmap(kernel, own, fits)
            key = self._name, backend, part, options, current_device()
            return partitioned(self._name, kernel, own, key) if own and is_split else kernel

        run: Implementation = functools.partial(bound, implementation)
        if (kernels := self._backward(backend)) and not unfused:
            if guarded:
                kernels = guarded_backward(self._name, self._kernels)
            backward = mappable(kernels.run, "backward")
            if self._every_mode:
                derivative = functools.partial(formula, self._derivative)
                return with_transpose(mappable(implementation), backward, derivative)
            forward = mappable(functools.partial(kernels.forward, implementation), "forward")
            reason = (
                f"{self._name} on {backend!r} has first derivatives in reverse mode only; "
                'for forward mode or higher derivatives, pass backend="xla"'
            )
            fused = with_backward(mappable(implementation), forward, backward, reason, self._names)
            return lambda *arrays: self._complete(fused(*arrays), *arrays, **options)
        if isinstance(self._derivative, str):
            return without_derivatives(
                run if backend in _PORTABLE else mappable(implementation),
                f"{self._name} is for inference, and has no derivative; "
                f"train with {self._derivative}",
            )
        if backend != "reference" and implementation is not self._derivative:
            derivative = functools.partial(formula, self._derivative)
            run = with_derivatives(mappable(implementation), derivative)
        return (lambda *arrays: with_names(run(*arrays), self._names)) if self._names else run


def backends_of(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[tuple[str, str]]:
    """Lists the `(op, backend)` of each library call in `fn(*args, **kwargs)`, in order.

    It traces `fn` on its array arguments, and runs nothing.

    Args:
        fn: A function that calls this library's ops or layers.
        args, kwargs: Its arguments. An array may be given as a `jax.ShapeDtypeStruct`.

    Returns:
        Pairs of names, such as `("ssd", "mosaic")`.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))

    def run(arrays: list[Any]) -> Any:
        merged = (
            leaf if array is None else array for leaf, array in zip(leaves, arrays, strict=True)
        )
        args, kwargs = jax.tree.unflatten(tree, merged)
        return fn(*args, **kwargs)

    arrays = [leaf if hasattr(leaf, "shape") else None for leaf in leaves]
    equations = versions.equations(jax.make_jaxpr(run)(arrays))
    names = (str(equation.params.get("name", "")) for equation in equations)
    parts = (name.split(".") for name in names if name.startswith(_PREFIX))
    return [(op, backend) for _, op, backend in parts]


def _in_float64(x: Any) -> Any:
    return x.astype(jnp.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x
