"""The benchmark's workloads: right at full size, and the same on every run."""

import jax
import jax.numpy as jnp
import pytest

import recurrent_jax as rj
from benchmarks.accuracy import distance
from benchmarks.builders.mla import DEEPSEEK
from benchmarks.builders.recurrent import Mamba
from benchmarks.lengths import LENGTHS
from benchmarks.measure import max_error
from benchmarks.workloads import Builder, workloads

pytestmark = pytest.mark.gpu

MAKE, EIGHTH = Builder(), Builder(shards=8)
WORKLOADS = workloads(MAKE) | {
    "checkpoints/conv": MAKE.conv(LENGTHS["ragged"], checkpoints=True),
    "checkpoints/ssd": MAKE.ssd([16000, 300], checkpoints=True),
    "checkpoints/kda": MAKE.delta([16000], checkpoints=True),
    "checkpoints/kda-softplus": MAKE.delta([16000], "softplus", checkpoints=True),
    "checkpoints/kda-ragged": MAKE.delta(LENGTHS["ragged"], checkpoints=True),
    "checkpoints/gdn": MAKE.delta(LENGTHS["ragged"], "scalar", checkpoints=True),
    "checkpoints/gdn-long": MAKE.delta([16000], "scalar", checkpoints=True),
    "checkpoints/ssd-ragged": MAKE.ssd(LENGTHS["ragged"], checkpoints=True),
    "paged_attention/decode-b64": MAKE.paged([1] * 64, 4000, page_size=16),
    "paged_attention/3x1001": MAKE.paged([1001] * 3, 4096),
    "kda_prefill/3x5k": MAKE.delta([5000] * 3),
    "mla_prefill/chunks": MAKE.mla_prefill(LENGTHS["ragged"][:20], 700, workspace=4096),
    "mla_prefill/fp8": MAKE.mla_prefill([1, 999, 1, 300], 100, fp8=True),
    "mla_prefill/deepseek": MAKE.mla_prefill([1, 999, 1, 300], 3000, model=DEEPSEEK),
    "mla_decode/fp8": MAKE.mla_decode(128, 2, fp8=True),
    "mla_decode/b8-fp8": MAKE.mla_decode(8, fp8=True),
    "mla_decode/b24": MAKE.mla_decode(24),
    "mla_decode/deepseek": MAKE.mla_decode(8, context=20000, model=DEEPSEEK),
    "sparse_mla/b56": MAKE.sparse(56),
    **{
        f"inkling/{kind}-{name}-{logits}": MAKE.inkling(*batch, kind, logits)
        for kind in ("global", "local")
        for name, batch in (("mixed", ([1, 999, 1, 300], 2500)), ("decode", ([1] * 32, 3000)))
        for logits in (True, False)
    },
    "eighth/mla_prefill": EIGHTH.mla_prefill([1, 999, 1, 300], 1000),
    "eighth/mla_decode-b8": EIGHTH.mla_decode(8),
    "eighth/mla_decode-b512x2": EIGHTH.mla_decode(512, 2, context=4000),
    "eighth/sparse_mla-b4": EIGHTH.sparse(4),
    "eighth/sparse_mla-b512": EIGHTH.sparse(512, requests=2),
    "eighth/inkling": EIGHTH.inkling([1, 999, 1, 300], 2500, "global", logits=False),
}

# In bfloat16, one of this layer's gradients is 1.4e-2 from float32 on `xla` too.
MAX_ERRORS = {"backward/mamba2-layer": max_error("backward/mamba2-layer")}


@jax.jit
def identical(a, b):
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return jnp.array([jnp.array_equal(x, y) for x, y in pairs]).all()


@pytest.mark.parametrize("name", WORKLOADS)
def test_matches_the_reference_on_every_run(name):
    call = WORKLOADS[name]
    arguments = call.draw()
    chosen = dict(rj.backends_of(call.function(), *arguments)).values()
    assert "xla" not in chosen
    expected = jax.jit(call.function("reference"))(*arguments)
    for backend in ("auto", "pallas") if "mosaic" in chosen else ("auto",):
        run = jax.jit(call.function(backend))
        first = run(*arguments)
        assert distance(first, expected) <= MAX_ERRORS.get(name, 1e-2), backend
        assert all(identical(run(*arguments), first) for _ in range(100)), backend


@pytest.mark.parametrize(
    "call",
    [MAKE.delta([2048] * 4, "scalar", heads=48), MAKE.ssd([512] * 4, Mamba(24, 128, 8))],
    ids=["gdn", "ssd"],
)
def test_groups_of_three_heads(call):
    expected = call.compile("reference")(*call.draw())
    for backend in ("xla", "pallas", "auto"):
        assert distance(call.compile(backend)(*call.draw()), expected) <= 1e-2, backend


@pytest.mark.parametrize("backend", ["pallas", "triton"])
@pytest.mark.parametrize("lengths", [[1] * 32, [700] * 3], ids=["decode", "prefill"])
def test_attention_does_not_race_the_preparation_of_its_keys(backend, lengths):
    call = MAKE.qkvr(lengths, lengths[0])
    state, arrays = call.draw()

    @jax.jit(static_argnums=0, donate_argnums=1)
    def layer(backend, caches, arrays):
        q, rel, *written = rj.qkvr_prep(**caches, **arrays, **call.options, backend=backend)
        return rj.relative_attention(q, rel, *written[1:], arrays["plan"]), written

    def run(backend):
        return layer(backend, jax.tree.map(lambda x: x * jnp.nan, state), arrays)[0]

    first = run(backend)
    assert distance(first, run("reference")) <= 1e-2
    assert all((run(backend) == first).all() for _ in range(100))
