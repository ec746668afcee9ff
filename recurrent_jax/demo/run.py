"""Prefills a ragged batch, decodes from it and speculates; reports backends, accuracy and speed."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import recurrent_jax as rj
from recurrent_jax.demo import arrays
from recurrent_jax.demo.arrays import Arrays, Sizes
from recurrent_jax.demo.model import Step

TOLERANCE = 2e-2  # Relative, on the worst token, slot or page. bfloat16 itself rounds to 4e-3.
_TIMED_RUNS = 5


def main() -> int:
    """Runs the demo. It returns 1 if any op is further than `TOLERANCE` from the reference."""
    device = jax.devices()[0]
    sizes = arrays.FULL if device.platform == "gpu" else arrays.SMALL
    print(f"Device: {device.device_kind}, with JAX {jax.__version__}")
    print(f"Shapes: {sizes.name}")
    print(
        f"Batch:  prompts of {list(sizes.prompts)} tokens; {sizes.decode_steps} decode steps; "
        f"one step with {arrays.DRAFTS} drafts",
        flush=True,
    )

    rng = np.random.default_rng(0)
    weights, pools, right = arrays.make_weights(sizes, rng), arrays.make_pools(sizes), True
    phases = []
    with ThreadPoolExecutor() as threads:  # Compiling takes most of the demo's time.
        for phase, plan, steps in _phases(sizes):
            inputs = arrays.make_projections(sizes, rng, steps, plan.capacity.tokens)
            arguments, writes = (weights, inputs, pools, plan), dict[str, list[str]]()
            serve = functools.partial(_serve, sizes, "auto", writes)
            check = functools.partial(_check, functools.partial(_serve, sizes, "reference", {}))
            served = jax.jit(serve, donate_argnums=2).lower(*arguments)
            checked = jax.jit(check).lower(served.out_info, *arguments)
            programs = [threads.submit(_compile, *job) for job in ((served, 1), (checked, 0))]
            backends = dict(rj.backends_of(serve, *arguments))
            phases.append((phase, plan, steps, inputs, programs, backends, writes))

    for phase, plan, steps, inputs, (serving, checking), backends, writes in phases:
        arguments = (weights, inputs, pools, plan)
        seconds, results = _time(serving.result(), *arguments)
        of_outputs, of_pools = jax.device_get(checking.result()(results, *arguments))
        print(f"\n{phase:<22}{'backend':<10}distance from the reference")
        for op, backend in backends.items():
            own = [of_outputs.get(op), *(of_pools[pool] for pool in writes.get(op, ()))]
            worst = float(max(jax.tree.leaves(own)))
            right &= worst <= TOLERANCE
            print(f"  {op:<20}{backend:<10}{worst:.1e}{'' if worst <= TOLERANCE else '  WRONG'}")
        print(f"  {steps * int(plan.lengths.sum()) / seconds:,.0f} tokens per second")
        pools = results[1]
    print("\nAll results match the reference." if right else "\nSome results are wrong.")
    return int(not right)


def _phases(sizes: Sizes) -> list[tuple[str, rj.Plan, int]]:
    """Lists each phase's name, first plan and number of steps."""
    count, width = len(sizes.prompts), sizes.pages_per_request
    table = np.random.default_rng(1).permutation(count * width).reshape(count, width)

    def plan(lengths: list[int], computed: list[int], **bounds: Any) -> rj.Plan:
        paging: dict[str, Any] = {
            "pages": table.size,
            "page_size": arrays.PAGE_SIZE,
            "pages_per_request": width,
        }
        paging |= {f"conv_{name}": size for name, size in paging.items()}
        paging["conv_width"] = arrays.TAPS
        capacity = rj.Capacity(requests=count + 1, slots=count, **paging, **bounds)
        return rj.plan_batch(
            lengths,
            computed=computed,
            slots=range(count),
            page_table=table,
            conv_table=table,
            speculative=True if capacity.speculative_tokens else None,
            capacity=capacity,
        )

    prompts = list(sizes.prompts)
    prefill = plan(prompts, [0] * count, tokens=-(-sum(prompts) // 128) * 128)
    decode = plan([1] * count, prompts, tokens=count + 1, tokens_per_request=1)
    window, decoded = 1 + arrays.DRAFTS, [n + sizes.decode_steps for n in prompts]
    verify = plan([window] * count, decoded, tokens=window * (count + 1), speculative_tokens=window)
    return [
        ("Prefill", prefill, 1),
        ("Decode", decode, sizes.decode_steps),
        ("Speculate", verify, 1),
    ]


def _serve(
    sizes: Sizes,
    backend: rj.Backend,
    writes: dict[str, list[str]],
    weights: Arrays,
    inputs: Arrays,
    pools: Arrays,
    plan: rj.Plan,
) -> tuple[Arrays, Arrays]:
    """Runs every step on the device, where the plan advances: each op's outputs, and the pools.

    Tracing it fills `writes`.
    """

    def advance(carry: tuple[Arrays, rj.Plan], inputs: Arrays) -> tuple[Any, Any]:
        step = Step(sizes, backend, weights, inputs, carry[0], carry[1])
        step.run()
        writes.update(step.writes)
        return (step.pools, step.plan.advance()), step.outputs

    (pools, _), outputs = jax.lax.scan(advance, (pools, plan), inputs)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), outputs), pools


def _compile(program: jax.stages.Lowered, cpu_level: int) -> jax.stages.Compiled:
    """Compiles a program. On a CPU, LLVM's higher levels take seconds and gain nothing here."""
    on_cpu = jax.default_backend() == "cpu"
    return program.compile({"xla_backend_optimization_level": cpu_level} if on_cpu else None)


def _check(reference: Callable[..., Any], results: Any, *arguments: Any) -> Any:
    return jax.tree.map(distance, results, reference(*arguments))


def distance(got: Array, expected: Array) -> Array:
    """Returns the worst relative L2 error over the leading axis. NaN is infinitely wrong."""
    got, expected = (x.astype(jnp.float32).reshape(len(x), -1) for x in (got, expected))
    error, size = (jnp.linalg.norm(x, axis=1) for x in (got - expected, expected))
    typical = jnp.sqrt(jnp.mean(size**2)) / 2 + 1e-30  # Small rows are judged against the others.
    return jnp.max(jnp.nan_to_num(error / jnp.maximum(size, typical), nan=jnp.inf, posinf=jnp.inf))


def _time(
    serve: Callable[..., Any], weights: Arrays, inputs: Arrays, pools: Arrays, plan: rj.Plan
) -> tuple[float, Any]:
    """Returns the median seconds for a phase, and its results."""
    times = []
    for _ in range(1 + _TIMED_RUNS):
        donated = jax.block_until_ready(jax.device_put(pools, may_alias=False))
        began = time.perf_counter()
        results = jax.block_until_ready(serve(weights, inputs, donated, plan))
        times.append(time.perf_counter() - began)
    return float(np.median(times[1:])), results
