"""The cotangents within each chunk, given the states at its edges. All chunks run side by side.

With L[s, t] = exp(aₜ − aₛ) for s ≤ t, and dy taken before the gate:

    dxₛ = Δₛ·(exp(a_last − aₛ)·dS Bₛ + Σₜ L[s, t]·(Bₛ·Cₜ)·dyₜ) + D ⊙ dyₛ
    dBₛ = Δₛ·(exp(a_last − aₛ)·dSᵀxₛ + Σₜ L[s, t]·(xₛ·dyₜ)·Cₜ)
    dCₜ = exp(aₜ)·S₀ᵀdyₜ + Σₛ L[s, t]·(xₛ·dyₜ)·Δₛ·Bₛ

A program takes all the heads of a group in turn, so dB and dC are summed in its registers.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.batch import Batch
from pallas_kernels.launch import Ref, launch
from pallas_kernels.maths import dot, exp2, sigmoid
from pallas_kernels.schedule import fill_rows, for_each
from pallas_kernels.ssd.backward.layout import Boundaries, Layout, Shares, Steps, V
from pallas_kernels.ssd.inputs import Head, Inputs
from pallas_kernels.tiles import Axis, divide, iota, load, load_f32, span, store


def pull(
    layout: Layout, inputs: Inputs, dy: Array, batch: Batch, steps: Steps, boundaries: Boundaries
) -> tuple[Inputs, Shares]:
    """The cotangents of x, B, C and z; each chunk's share of D's; and what those of dt need."""
    (rows, heads, dim), groups, dtype = inputs.x.shape, inputs.B.shape[1], inputs.x.dtype
    tiles = heads // groups * layout.blocks

    def kernel(
        program: Array,
        inputs: Inputs,
        d_output: Ref,
        batch: Batch,
        steps: Steps,
        boundaries: Boundaries,
        d: Inputs,
        shares: Shares,
    ) -> None:
        chunk, group = divide(program, groups)
        first, end = steps.first[chunk], steps.end[chunk]
        tokens, columns, step = span(first, layout.chunk, end), layout.columns, iota(layout.chunk)

        def put(ref, *index, value):
            if ref is not None:
                store(ref, *index, value=value)

        def locate(i: Array) -> tuple[Array, Array, Axis]:
            head, part = divide(group * tiles + i, layout.blocks)
            return head, part, layout.dims(part)

        def load_steps(i: Array) -> tuple[Array, Array, Array]:
            head, *_ = locate(jnp.minimum(i, tiles - 1))
            a, delta = (load(ref, chunk, head, layout.steps) for ref in (steps.a, steps.delta))
            return a, delta, load(steps.a, chunk, head, layout.chunk - 1)

        @pl.when(first < end)
        def _() -> None:
            b, c = (load(ref, tokens, group, columns) for ref in (inputs.B, inputs.C))
            ts = V.get('ts', 0)
            scores = dot(c, b.T) if ts else dot(b, c.T)
            S, T = ((lambda v: v[None, :]), (lambda v: v[:, None]))[:: 1 if ts else -1]

            def add_tile(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                d_b, d_c, d_scores, a, delta, last = carry
                following = load_steps(i + 1)  # Triton pipelines only the loads that feed a dot.
                if not V.get("prefetch", 0):
                    following = a, delta, last
                    a, delta, last = load_steps(i)
                head, part, dims = locate(i)
                skip = Head.load(inputs, head, dims).D
                x, dy = (load(ref, tokens, head, dims) for ref in (inputs.x, d_output))
                state, d_state = (load(ref, chunk, head, dims, columns) for ref in boundaries)
                since, until = exp2(a), exp2(last - a)
                decay = jnp.where(S(step) <= T(step), exp2(T(a) - S(a)), 0)
                recalled = dot(c, state.T)

                if inputs.z is not None:
                    weights = (scores * decay * delta[:, None]).astype(dtype)
                    y = recalled * since[:, None] + dot(weights.T, x)
                    y = y if skip is None else y + skip * x.astype(jnp.float32)
                    z = load_f32(inputs.z, tokens, head, dims)
                    gate, wide = sigmoid(z), dy.astype(jnp.float32)
                    store(d.z, tokens, head, dims, value=wide * y * gate * (1 + z * (1 - gate)))
                    dy = (wide * z * gate).astype(dtype)

                place = chunk, head, part
                xf, dyf = x.astype(jnp.float32), dy.astype(jnp.float32)
                if V.get("late", 0):
                    to_c = dot(dy, state)
                    put(shares.recalled, *place, layout.steps, value=jnp.sum(to_c * c.astype(jnp.float32), axis=1) * since)
                    d_c += to_c * since[:, None]
                    d_b += dot(x, d_state) * (until * delta)[:, None]
                else:
                    put(shares.recalled, *place, layout.steps, value=jnp.sum(recalled * dyf, axis=1) * since)
                    d_c += dot((dyf * since[:, None]).astype(dtype), state)
                    d_b += dot((xf * (until * delta)[:, None]).astype(dtype), d_state)
                if V.get("trace", 1):
                    r = iota(layout.height)
                    carried = jnp.sum(jnp.where(r[:, None] == r[None, :], dot(state, d_state.T), 0))
                else:
                    carried = jnp.sum(state.astype(jnp.float32) * d_state.astype(jnp.float32))
                put(shares.carried, *place, value=exp2(last) * carried)

                pairs = (dot(dy, x.T) if ts else dot(x, dy.T)) * decay
                d_scores += pairs * S(delta)
                pairs *= scores
                put(shares.within, *place, layout.steps, value=jnp.sum(pairs * S(delta), axis=ts))
                passed = dot(b, d_state.T) * until[:, None]
                if layout.height == layout.chunk and not ts:
                    d_delta = jnp.sum(pairs + passed * xf, axis=1)
                else:
                    d_delta = jnp.sum(pairs, axis=1 - ts) + jnp.sum(passed * xf, axis=1)
                put(shares.d_delta, *place, layout.steps, value=d_delta)
                m = (scores * decay).astype(dtype)
                if V.get("unchain", 1):
                    d_x = passed * delta[:, None] + dot(m.T if ts else m, dy) * delta[:, None]
                else:
                    d_x = (passed + dot(m.T if ts else m, dy)) * delta[:, None]
                if skip is not None:
                    d_x += skip * dyf
                    if skip.ndim:
                        put(d.D, chunk, head, dims, value=jnp.sum(xf * dyf, axis=0))
                    else:
                        put(d.D, *place, layout.steps, value=jnp.sum(xf * dyf, axis=1))
                put(d.x, tokens, head, dims, value=d_x)
                if "B" not in role: d_b = carry[0]
                if "C" not in role: d_c = carry[1]
                if "s" not in role: d_scores = carry[2]
                return d_b, d_c, d_scores, *following

            zero, blank = jnp.int32(0), jnp.zeros(b.shape, jnp.float32)
            carry = blank, blank, jnp.zeros_like(scores), *load_steps(zero)
            d_b, d_c, d_scores, *_ = lax.fori_loop(zero, jnp.int32(tiles), add_tile, carry)
            d_scores = (d_scores.T if ts else d_scores).astype(dtype)
            if "S" in role and "s" not in role:
                d_scores = load(d.A, chunk, group, layout.steps, layout.steps)
            elif "s" in role and "S" not in role:
                put(d.A, chunk, group, layout.steps, layout.steps, value=d_scores)
            put(d.B, tokens, group, columns, value=d_b + dot(d_scores, c))
            put(d.C, tokens, group, columns, value=d_c + dot(d_scores.T, b))

        def fill(ref: Ref, *place: Array | Axis) -> None:
            if ref is not None:
                fill_rows(ref, batch.tokens, rows, *place, lane=chunk, lanes=layout.chunks)

        def fill_tile(i: Array) -> None:
            head, _, dims = locate(i)
            for ref in (d.x, d.z):
                fill(ref, head, dims)

        @pl.when(batch.tokens < rows)
        def _() -> None:
            for_each(0, 1, tiles, fill_tile)
            for ref in (d.B, d.C):
                fill(ref, group, columns)

    def floats(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((layout.chunks, heads, *shape), jnp.float32)

    d = inputs.map_tokens(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype))
    by_step = floats(layout.blocks, layout.chunk)
    d = d._replace(dt=None, A=None, D=None if inputs.D is None else floats(dim) if inputs.D.ndim == 2 else by_step, dt_bias=None)
    shares = Shares(by_step, by_step, by_step, floats(layout.blocks))

    def go(d, shares, n=""):
        r = launch(
            kernel,
            name="ssd_chunk_gradients" + n,
            inputs={"inputs": inputs, "d_output": dy, "batch": batch, "steps": steps, "boundaries": boundaries},
            outputs={"d": d, "shares": shares},
            programs=layout.chunks * groups,
            warps=V.get("warps" + n, layout.warps),
            stages=V.get("stages" + n, layout.stages),
        )
        return r["d"], r["shares"]

    split = V.get("split")
    if not split:
        role = "BCsS"
        return go(d, shares)
    ds = jax.ShapeDtypeStruct((layout.chunks, groups, layout.chunk, layout.chunk), dtype)
    if split == "Y":
        role = "s"
        d1, s1 = go(d._replace(B=None, C=None, A=ds), shares._replace(recalled=None, carried=None))
        role = "BCS"
        d2, s2 = go(d._replace(x=None, D=None, A=d1.A), shares._replace(d_delta=None, within=None), "2")
        return d1._replace(B=d2.B, C=d2.C, A=None), s1._replace(recalled=s2.recalled, carried=s2.carried)
    role = "Bs"
    d1, s1 = go(d._replace(C=None, A=ds), shares._replace(recalled=None, carried=None))
    role = "CS"
    d2, s2 = go(d._replace(x=None, D=None, B=None, A=d1.A), shares._replace(d_delta=None, within=None), "2")
    return d1._replace(C=d2.C, A=None), s1._replace(recalled=s2.recalled, carried=s2.carried)
