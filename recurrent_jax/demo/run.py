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
from recurrent_jax.demo import model
from recurrent_jax.demo.model import Arrays, Sizes

TOLERANCE = 2e-2  # Relative, on the worst token, slot or page. bfloat16 itself rounds to 4e-3.
_TIMED_RUNS = 5


def main() -> int:
    """The exit status: 1 if any op is further than `TOLERANCE` from the reference."""
    device = jax.devices()[0]
    sizes = model.FULL if device.platform == "gpu" else model.SMALL
    print(f"Device: {device.device_kind}, with JAX {jax.__version__}")
    print(f"Shapes: {sizes.name}")
    print(
        f"Batch:  prompts of {list(sizes.prompts)} tokens; {sizes.decode_steps} decode steps; "
        f"one step with {model.DRAFTS} drafts",
        flush=True,
    )

    rng = np.random.default_rng(0)
    weights, pools, right = model.make_weights(sizes, rng), model.make_pools(sizes), True
    phases = []
    with ThreadPoolExecutor() as threads:  # Compiling takes most of the demo's time.
        for phase, plan, steps in _phases(sizes):
            inputs = model.make_projections(sizes, rng, steps, plan.capacity.tokens)
            check = jax.jit(functools.partial(_check, sizes))
            serve = jax.jit(functools.partial(_serve, sizes), donate_argnums=2)
            lowered = (fn.lower(weights, inputs, pools, plan) for fn in (check, serve))
            phases.append(
                (phase, plan, steps, inputs, [threads.submit(x.compile) for x in lowered])
            )

    for phase, plan, steps, inputs, (checking, serving) in phases:
        arguments = (weights, inputs, pools, plan)
        print(f"\n{phase:<22}{'backend':<10}distance from the reference")
        backends = dict(rj.backends_of(functools.partial(_serve, sizes), *arguments))
        distances = jax.device_get(checking.result()(*arguments))
        for op, backend in backends.items():
            worst = float(distances[op].max())
            right &= worst <= TOLERANCE
            print(f"  {op:<20}{backend:<10}{worst:.1e}{'' if worst <= TOLERANCE else '  WRONG'}")
        seconds, pools = _time(serving.result(), *arguments)
        print(f"  {steps * int(plan.lengths.sum()) / seconds:,.0f} tokens per second")
    print("\nAll results match the reference." if right else "\nSome results are wrong.")
    return int(not right)


def _phases(sizes: Sizes) -> list[tuple[str, rj.Plan, int]]:
    """Each phase's name, first plan and number of steps."""
    count, width = len(sizes.prompts), sizes.pages_per_request
    table = np.random.default_rng(1).permutation(count * width).reshape(count, width)

    def plan(lengths: list[int], computed: list[int], **bounds: Any) -> rj.Plan:
        paging: dict[str, Any] = {
            "pages": table.size,
            "page_size": model.PAGE_SIZE,
            "pages_per_request": width,
        }
        capacity = rj.Capacity(requests=count + 1, slots=count, **paging, **bounds)
        return rj.plan_batch(
            lengths,
            computed=computed,
            slots=range(count),
            page_table=table,
            speculative=True if capacity.speculative_tokens else None,
            capacity=capacity,
        )

    prompts = list(sizes.prompts)
    prefill = plan(prompts, [0] * count, tokens=-(-sum(prompts) // 128) * 128)
    decode = plan([1] * count, prompts, tokens=count + 1, tokens_per_request=1)
    window, decoded = 1 + model.DRAFTS, [n + sizes.decode_steps for n in prompts]
    verify = plan([window] * count, decoded, tokens=window * (count + 1), speculative_tokens=window)
    return [
        ("Prefill", prefill, 1),
        ("Decode", decode, sizes.decode_steps),
        ("Speculate", verify, 1),
    ]


def _loop(
    step: Callable[..., Any], inputs: Arrays, pools: Arrays, plan: rj.Plan
) -> tuple[Any, Arrays]:
    """Runs every step on the device; the plan advances there."""

    def advance(carry: tuple[Arrays, rj.Plan], inputs: Arrays) -> tuple[Any, Any]:
        pools, plan = carry
        outputs, pools = step(inputs, pools, plan)
        return (pools, plan.advance()), outputs

    (pools, _), outputs = jax.lax.scan(advance, (pools, plan), inputs)
    return outputs, pools


def _serve(sizes: Sizes, weights: Arrays, *arguments: Any) -> tuple[Arrays, Arrays]:
    def call(op: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
        return op(*arrays, **options)

    return _loop(functools.partial(model.step, sizes, weights, call=call), *arguments)


def _check(sizes: Sizes, weights: Arrays, *arguments: Any) -> Arrays:
    """Each op's distance, at each step, from the reference on the same operands."""

    def step(inputs: Arrays, pools: Arrays, plan: rj.Plan) -> tuple[Arrays, Arrays]:
        distances: Arrays = {}

        def call(op: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
            got, expected = op(*arrays, **options), op(*arrays, **options, backend="reference")
            each = jax.tree.leaves(jax.tree.map(distance, got, expected))
            distances[op.__name__] = jnp.max(jnp.stack([distances.get(op.__name__, 0.0), *each]))
            return got

        return distances, model.step(sizes, weights, inputs, pools, plan, call)[1]

    return dict(_loop(step, *arguments)[0])


def distance(got: Array, expected: Array) -> Array:
    """The worst relative L2 error over the leading axis. NaN is infinitely wrong."""
    got, expected = (x.astype(jnp.float32).reshape(len(x), -1) for x in (got, expected))
    error, size = (jnp.linalg.norm(x, axis=1) for x in (got - expected, expected))
    typical = jnp.sqrt(jnp.mean(size**2)) / 2 + 1e-30  # Small rows are judged against the others.
    return jnp.max(jnp.nan_to_num(error / jnp.maximum(size, typical), nan=jnp.inf, posinf=jnp.inf))


def _time(
    serve: Callable[..., Any], weights: Arrays, inputs: Arrays, pools: Arrays, plan: rj.Plan
) -> tuple[float, Arrays]:
    """The median seconds for a phase, and the pools that it leaves."""
    times = []
    for _ in range(1 + _TIMED_RUNS):
        donated = jax.block_until_ready(jax.tree.map(jnp.copy, pools))
        began = time.perf_counter()
        _, after = jax.block_until_ready(serve(weights, inputs, donated, plan))
        times.append(time.perf_counter() - began)
    return float(np.median(times[1:])), after
