"""Each Hopper kernel on hundreds of random ragged batches, with NaN in all that it must not read.

Every batch runs twice, must give the same bits, and is compared with `xla` in float32. One capacity
holds them all, so each case compiles once. `SOAK_BATCHES=2` makes it short enough for
compute-sanitizer.
"""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recurrent_jax as rj
from tests.support import BF16, F32, FP8, TOLERANCE, normal, page_table

pytestmark = [pytest.mark.gpu, pytest.mark.mosaic]

BATCHES = int(os.environ.get("SOAK_BATCHES", "200"))
TOKENS, REQUESTS, SLOTS, PAGE, WIDTH, PAGES = 640, 12, 30, 16, 200, 2400
LONG = 4096
PACKED = rj.Capacity(tokens=TOKENS, requests=REQUESTS)
POOLED = dataclasses.replace(PACKED, slots=SLOTS, checkpoints=True)
PAGED = dataclasses.replace(PACKED, pages=PAGES, page_size=PAGE, pages_per_request=WIDTH)


def draw_lengths(rng, tokens=TOKENS):
    """Empty requests, decodes, lengths around a tile, and long ones."""
    count = rng.integers(1, REQUESTS + 1)
    kinds = [0, 1, 1, *(16 * rng.integers(1, 9, 2) + rng.integers(-1, 2, 2))]
    lengths = [rng.choice([*kinds, *rng.integers(2, tokens * 5 // 8, 3)]) for _ in range(count)]
    return np.diff(np.minimum(np.cumsum([0, *lengths]), tokens))


def packed_batch(rng, tokens=TOKENS):
    """A plan, and which rows of each kind of array it may read."""
    lengths, capacity = draw_lengths(rng, tokens), dataclasses.replace(PACKED, tokens=tokens)
    return rj.plan_batch(lengths, capacity=capacity), {tokens: np.arange(tokens) < lengths.sum()}


def pooled_batch(rng, tokens=TOKENS):
    lengths, capacity = draw_lengths(rng, tokens), dataclasses.replace(POOLED, tokens=tokens)
    count = len(lengths)
    slots, spare = rng.permutation(SLOTS)[: 2 * count].reshape(2, count)
    slots = np.where(rng.random(count) < 0.1, -1, slots)
    computed = rng.integers(0, 2, count) * 32
    offsets = np.where(slots >= 0, 16 * rng.integers(0, lengths // 16 + 1), 0)
    saved = {"checkpoint_offsets": offsets, "checkpoint_slots": np.where(offsets, spare, -1)}
    plan = rj.plan_batch(lengths, computed=computed, slots=slots, **saved, capacity=capacity)
    rows = np.zeros(tokens, bool)
    rows[: lengths.sum()] = np.repeat(slots >= 0, lengths)
    return plan, {tokens: rows, SLOTS: np.isin(range(SLOTS), slots[computed * lengths > 0])}


def paged_batch(rng, window=None, longest=TOKENS):
    lengths = draw_lengths(rng) % (longest + 1)
    computed = rng.integers(0, rng.choice([1, 1, 600, 600, 2500], len(lengths)))
    table = page_table(rng, lengths + computed, PAGE, PAGES)
    cached = np.zeros((PAGES, PAGE), bool)
    for pages, length, before in zip(table, lengths, computed, strict=True):
        seen = np.arange(max(0, before + 1 - (window or np.inf)), (before + length) * (length > 0))
        cached[np.array(pages, int)[seen // PAGE], seen % PAGE] = True
    capacity = dataclasses.replace(PAGED, tokens_per_request=longest)
    plan = rj.plan_batch(lengths, computed=computed, page_table=table, capacity=capacity)
    return plan, {TOKENS: np.arange(TOKENS) < lengths.sum(), PAGES: cached}


def relative(q, features, projection, **rest):
    return rj.relative_attention(q, rj.RelativeFeatures(features, projection), **rest)


def sparse(q, cache, plan, backend, **options):
    chosen = (plan.positions[:, None] + 1) * jnp.arange(-3, 67) // 64  # Some lie out of reach.
    rows, counts = rj.sparse_mla_rows(chosen, plan, cache, backend="xla")
    return rj.sparse_latent_attention(q, cache, rows, counts, backend=backend, **options)


def pulled(op, **options):
    """The gradients of an op's first result."""

    def pull(cotangent, plan, backend, **arrays):
        run = functools.partial(op, plan=plan, **options, backend=backend)
        return jax.vjp(lambda x: jax.tree.leaves(run(**x))[0], arrays)[1](cotangent)

    return pull


def by_token(**shapes):
    return {name: (TOKENS, *shape) for name, shape in shapes.items()}


def by_page(*shape):
    return PAGES, PAGE, *shape


def delta(key_heads, heads, *channels):
    keys = key_heads, 128
    return by_token(q=keys, k=keys, v=(heads, 128), gate=(heads, *channels), beta=(heads,))


def ssd(heads, dim=64, state=128, z=False):
    shapes = by_token(x=(heads, dim), dt=(heads,), B=(2, state), C=(2, state))
    shapes |= by_token(z=(heads, dim)) if z else {}
    options = {"A": -np.geomspace(0.01, 4, heads, dtype=F32), "dt_softplus": True}
    return rj.ssd_prefill, pooled_batch, shapes | {"pool": (SLOTS, heads, dim, state)}, options


def delta_prefill(key_heads, heads, *channels, **options):
    shapes = delta(key_heads, heads, *channels) | {"pool": (SLOTS, heads, 128, 128)}
    return rj.delta_rule_prefill, pooled_batch, shapes, options


def cached(op, shapes, longest=TOKENS, **options):
    draw = functools.partial(paged_batch, window=options.get("window"), longest=longest)
    return op, draw, shapes, options


def two_groups(group, dim):
    """The shapes of two KV heads."""
    return by_token(q=(2 * group, dim)) | dict.fromkeys(("k_cache", "v_cache"), by_page(2, dim))


def latent(op, heads, rank, **options):
    shapes = by_token(q=(heads, rank + 64)) | {"cache": by_page(rank + 64)}
    return cached(op, shapes, rank=rank, scale=rank**-0.5, **options)


def gradients(key_heads, heads, *channels, **options):
    shapes = delta(key_heads, heads, *channels) | by_token(cotangent=(heads, 128))
    shapes["initial_state"] = REQUESTS, heads, 128, 128
    return pulled(rj.packed_delta_rule, **options), packed_batch, shapes, {}


def ssd_gradients(heads):
    _, _, shapes, options = ssd(heads)
    shapes |= {"initial_state": (REQUESTS, *shapes.pop("pool")[1:]), "cotangent": shapes["x"]}
    return pulled(rj.packed_ssd, **options), packed_batch, shapes, {}


def attention_gradients(dim, **options):
    shapes = by_token(q=(32, dim), k=(8, dim), v=(8, dim), cotangent=(32, dim))
    return pulled(rj.packed_attention, **options), packed_batch, shapes, {}


def in_pieces(case):
    """The case in so many rows that there is room to cut its long requests."""
    op, draw_batch, shapes, options = case
    shapes = {n: (LONG, *x[1:]) if x[0] == TOKENS else x for n, x in shapes.items()}
    return op, functools.partial(draw_batch, tokens=LONG), shapes, options


QKV = by_token(q=(8, 128), k=(2, 128), v=(2, 128))
CACHED = by_token(q=(8, 128)) | dict.fromkeys(("k_cache", "v_cache"), by_page(2, 128))
MANY_HEADS = by_token(q=(64, 128))  # Each program then takes several tiles.
FEATURES = by_token(features=(8, 16)) | {"projection": (16, 200)}
CASES = {
    "packed attention": (rj.packed_attention, packed_batch, QKV, {"window": 100}),
    "paged attention": cached(rj.paged_attention, CACHED | MANY_HEADS, return_lse=True),
    "paged verifies": cached(
        rj.paged_attention, two_groups(7, 96), longest=8, sinks=np.ones(14, F32)
    ),
    "paged fp8": cached(
        rj.paged_attention, two_groups(5, 128), window=1500, k_scale=0.5, v_scale=2
    ),
    "paged fp8 decodes": cached(
        rj.paged_attention, two_groups(4, 64), longest=1, k_scale=1, v_scale=1
    ),
    "heads of 256": cached(rj.paged_attention, two_groups(4, 256), soft_cap=5.0),
    "relative logits": cached(rj.relative_attention, CACHED | by_token(rel=(8, 64)), window=300),
    "relative features": cached(relative, CACHED | FEATURES),
    "latent": latent(rj.latent_attention, 16, 512),
    "latent, split keys": latent(rj.latent_attention, 40, 512, longest=4),
    "latent fp8": latent(rj.latent_attention, 48, 512, cache_scale=0.5),
    "latent in a cluster": latent(rj.latent_attention, 64, 1024, window=200),
    "latent fp8, split in a cluster": latent(
        rj.latent_attention, 8, 1024, longest=4, cache_scale=0.5
    ),
    "sparse": latent(sparse, 64, 512),
    "sparse fp8": latent(sparse, 8, 256, cache_scale=0.5),
    # With few heads the scans have one consumer and two preparers, and otherwise the reverse.
    "ssd, few heads": ssd(4),
    "ssd": ssd(48),
    "ssd with z": ssd(48, z=True),
    "ssd, state of 256": ssd(48, state=256),
    "ssd, state of 256, few heads": ssd(4, state=256, z=True),
    "ssd, heads of 128": ssd(24, dim=128, state=256, z=True),
    "gdn": delta_prefill(8, 24),
    "kda, few heads": delta_prefill(2, 2, 128, lower_bound=-5.0),
    "kda": delta_prefill(24, 24, 128, lower_bound=-5.0),
    "kda softplus, few heads": delta_prefill(2, 2, 128),
    "kda softplus": delta_prefill(24, 24, 128),
    "gdn gradients": gradients(2, 4),
    "kda gradients": gradients(2, 2, 128, lower_bound=-5.0),
    "kda softplus gradients": gradients(2, 2, 128),
    "ssd gradients": ssd_gradients(16),
    "attention gradients": attention_gradients(128, window=100),
    "attention gradients, heads of 256": attention_gradients(256),
    "ssd in pieces": in_pieces(ssd(8)),
    "kda softplus in pieces": in_pieces(delta_prefill(2, 2, 128)),
    "gdn gradients in pieces": in_pieces(gradients(2, 4)),
}


@jax.jit
def compare(got, again, expected):
    """Each row's L2 error and size. The errors are infinite if the two runs differ in any bit.

    Untouched slots hold NaN and padding's LSE is −∞, so such entries must stand in the same places.
    """
    bits = [x.view(f"uint{8 * x.itemsize}") for x in (got, again)]
    finite = jnp.isfinite(expected)
    sound = jnp.array_equal(*bits) & jnp.array_equal(jnp.isfinite(got), finite)
    rows = (jnp.where(finite, x, 0).reshape(len(x), -1) for x in (got - expected, expected))
    error, size = (jnp.linalg.norm(x, axis=1) for x in rows)
    return jnp.where(sound, error, jnp.inf), size


@pytest.mark.parametrize("name", CASES)
def test_random_batches(name):
    op, draw_batch, shapes, options = CASES[name]
    rng = np.random.default_rng(0)
    dtypes = {"pool": F32, "initial_state": F32, "cache": FP8 if "cache_scale" in options else BF16}
    dtypes |= dict.fromkeys(("k_cache", "v_cache"), FP8 if "k_scale" in options else BF16)
    values = {
        key: normal(rng, *shape, dtype=dtypes.get(key, BF16)) for key, shape in shapes.items()
    }
    values = jax.device_put(values)

    @functools.partial(jax.jit, static_argnums=0)
    def run(backend, values, plan, readable):
        def poisoned(x):
            x = x.astype(F32) if backend == "xla" and x.dtype == BF16 else x
            if (rows := readable.get(len(x))) is None:
                return x
            return jnp.where(jnp.expand_dims(rows, range(rows.ndim, x.ndim)), x, jnp.nan)

        arrays = jax.tree.map(poisoned, values)
        return jax.tree.leaves(op(**arrays, plan=plan, **options, backend=backend))

    results = []
    for _ in range(BATCHES if "pieces" not in name else -(-BATCHES // 4)):  # `xla` is slow there.
        batch = jax.device_put(draw_batch(rng))
        runs = [run(backend, values, *batch) for backend in ("mosaic", "mosaic", "xla")]
        results.append(jax.tree.map(compare, *runs))
    for number, by_batch in enumerate(zip(*jax.device_get(results), strict=True)):
        error, size = np.swapaxes(by_batch, 0, 1)
        typical = np.sqrt(
            np.mean(size[size > 0] ** 2)
        )  # A row that happens to cancel counts as one.
        worst = (error / np.maximum(size, typical)).max(axis=1)
        print(f"{name}, result {number}: {worst.max():.1e} in batch {worst.argmax()}")
        assert worst.max() <= (2 if "gradients" in name else 1) * TOLERANCE[BF16]
