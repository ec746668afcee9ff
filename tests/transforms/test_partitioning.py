"""Under plain `jit`, dense ops and layers keep their batch and heads split over a mesh."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import recurrent_jax as rj
from benchmarks import offline
from recurrent_jax.layers import Attention, GatedDeltaNet, Mamba2, Rope, Shards
from tests.layers import small
from tests.layers.stepping import quick_jit
from tests.support import BF16, F32, cases, normal, only
from tests.transforms.cases import CASES, assert_trees_close, family, loss_of
from tests.transforms.meshes import collectives, mesh_of

pytestmark = [
    pytest.mark.transforms,
    pytest.mark.usefixtures("on_cpu"),
    pytest.mark.filterwarnings("error:.*cannot keep"),
]


def placed(case, mesh):
    """Splits the batch over "data", and any heads or channels that it can over "model"."""

    def place(key, x):
        axis = 2 if key in case.tokens or (key == "initial_state" and x.ndim == 3) else 0
        axis = 1 if key == "initial_state" and x.ndim == 4 else axis
        spec = [None] * x.ndim
        spec[axis] = "model" if x.shape[axis] % mesh.shape["model"] == 0 else None
        spec[0] = spec[0] if key in case.params else "data"
        return jax.device_put(x, NamedSharding(mesh, P(*spec)))

    return {key: place(key, x) for key, x in case.arrays.items()}


def with_gradients(run):
    return jax.value_and_grad(loss_of(run))


def assert_only_sums_cross(compiled):
    assert {kind for kind, _ in collectives(compiled)} <= {"all-reduce"}


@pytest.mark.covering("name", backend=["pallas"])
@pytest.mark.covering("kind", "backend")
@pytest.mark.parametrize("sizes", [(2, 2), (1, 4)], ids=["2x2", "more devices than groups"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("backend", cases(["reference", "xla", "pallas"]))
@pytest.mark.parametrize("name", ["conv", "ssd", "gdn", "attention with options", "norm"])
def test_an_op_and_its_gradients_gather_nothing(name, backend, kind, sizes):
    case = CASES[name]() if name in CASES else family(name, packed=False)
    if name == "norm":
        case = case._replace(options={"group_size": 2})
    mesh = mesh_of(kind, data=sizes[0], model=sizes[1])
    arrays = placed(case, mesh)
    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        compiled = quick_jit(with_gradients(case.on(backend))).lower(arrays).compile()
    # Keys that every device holds get their gradients back whole, on `xla` perhaps while they
    # are still padded to two chunks of 64. Nothing else is gathered.
    whole = [x for key, x in arrays.items() if key in case.tokens and x.is_fully_replicated]
    sizes = {x.size // x.shape[1] * time for x in whole for time in (x.shape[1], 128)}
    crossing = [x for x in collectives(compiled) if x[0] != "all-reduce"]
    assert len(crossing) <= len(whole)
    assert set(crossing) <= {("all-gather", size) for size in sizes}
    expected = quick_jit(with_gradients(case.on("xla")))(case.arrays)
    assert_trees_close(compiled(arrays), expected)


@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_results_stay_split_with_no_mesh_in_context_and_under_vmap(backend):
    case = CASES["conv"]()
    for kind in (AxisType.Auto, AxisType.Explicit):
        arrays = placed(case, mesh_of(kind, data=2, model=2))

        def example(x, weight):
            return rj.causal_conv(x[None], weight, backend=backend)[0][0]

        for y in (
            case.on(backend)(arrays)[0],
            jax.jit(jax.vmap(example, (0, None)))(arrays["x"], arrays["weight"]),
        ):
            assert y.addressable_shards[0].data.shape == (1, 72, 4)


@pytest.mark.filterwarnings("default:.*cannot keep")
@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_an_axis_that_cannot_stay_split_is_named(backend):
    case = CASES["conv"]()
    run = quick_jit(case.on(backend))

    def by_time(kind):
        sharding = NamedSharding(mesh_of(kind, x=4), P(None, "x"))
        return case.arrays | {"x": jax.device_put(case.arrays["x"], sharding)}

    with pytest.warns(UserWarning, match="causal_conv cannot keep `time` split over .* axis x"):
        assert_trees_close(run(by_time(AxisType.Auto)), case.oracle(case.arrays))
    with pytest.raises(ValueError, match="x has its `time` split over the mesh axis 'x'"):
        run(by_time(AxisType.Explicit))


@pytest.mark.slow
def test_a_mapped_axis_and_the_batch_inside_it_both_stay_split():
    mesh, x = mesh_of(data=2, model=2), normal(np.random.default_rng(0), 2, 2, 3, 8)
    arrays = jax.device_put(
        (x, x[:, 0, 0]), (NamedSharding(mesh, P("model", "data")), NamedSharding(mesh, P("model")))
    )

    def norm(backend):
        return quick_jit(jax.vmap(lambda x, w: rj.gated_rms_norm(x, x, w, backend=backend)))

    compiled = norm("pallas").lower(*arrays).compile()
    assert collectives(compiled) == []
    assert_trees_close(compiled(*arrays), norm("xla")(x, x[:, 0, 0]))


@pytest.mark.filterwarnings("default:.*cannot keep")
def test_heads_that_cut_across_groups_are_named():
    q = jax.device_put(
        np.ones((1, 2, 6, 4), F32), NamedSharding(mesh_of(x=2, y=2), P(None, None, "x"))
    )
    with pytest.warns(UserWarning, match="attention cannot keep `heads` split"):
        rj.attention(q, *np.ones((2, 1, 2, 3, 4), F32))
    x = q.reshape(1, 2, 24)
    with pytest.warns(UserWarning, match="gated_rms_norm cannot keep `heads` split"):
        rj.gated_rms_norm(x, x, np.ones(24, F32), group_size=8)


def test_other_transforms_still_take_an_op_on_a_mesh():
    x = jax.device_put(np.ones((4, 3, 2), F32), NamedSharding(mesh_of(x=4), P("x")))
    weight, expected = np.ones((2, 2), F32), np.float32([[[2] * 2, [2] * 2, [1] * 2]] * 4)
    transposed = jax.linear_transpose(lambda x: rj.causal_conv(x, weight)[0], x)
    assert_trees_close(transposed(x)[0], expected)
    elsewhere = jax.device_put(weight, NamedSharding(mesh_of(a=2, b=2), P()))
    assert_trees_close(rj.causal_conv(x, elsewhere)[0], expected[:, ::-1])
    with jax.disable_jit():
        y = rj.gated_rms_norm(weight, weight, weight[0], backend="pallas")
    assert_trees_close(y, np.ones((2, 2), F32))


@pytest.mark.slow
def test_weights_that_are_split_like_the_batch_are_gathered_and_not_the_batch():
    layer, mesh = small.LAYERS["GQA"], mesh_of(AxisType.Explicit, data=4)
    weights, x = small.weights(layer), np.ones((4, 33, small.HIDDEN), F32)
    weights["out_proj"], x = jax.device_put(
        (weights["out_proj"], x), NamedSharding(mesh, P("data"))
    )
    gradient = quick_jit(jax.grad(lambda weights, x: layer.dense(weights, x).var()))
    with jax.set_mesh(mesh):
        crossing = collectives(gradient.lower(weights, x).compile())
    moved = {entry for entry in crossing if entry[0] not in ("all-reduce", "reduce-scatter")}
    assert moved == {("all-gather", weights["out_proj"].size)}


def test_a_split_program_can_be_exported_or_lowered_for_an_abstract_mesh():
    mesh = mesh_of(x=4)
    run = jax.jit(functools.partial(rj.causal_conv, backend="xla"))
    for own in (mesh, jax.sharding.AbstractMesh((4,), ("x",), (AxisType.Auto,))):
        x = jax.ShapeDtypeStruct((4, 3, 2), F32, sharding=NamedSharding(own, P("x")))
        assert jax.export.export(run)(x, np.ones((2, 2), F32)).nr_devices == 4
        assert run.trace(x, np.ones((2, 2), F32)).lower(lowering_platforms=("cpu",)).as_text()


def test_programs_that_differ_in_an_option_differ_before_they_are_partitioned():
    """Some users have JAX's persistent cache overlook the callback that holds the kernels."""
    x = jax.ShapeDtypeStruct((4, 8), F32, sharding=NamedSharding(mesh_of(x=4), P("x")))

    def constants(eps):
        norm = jax.jit(lambda x: rj.gated_rms_norm(x, x, x[0], eps=eps, backend="pallas"))
        return [line for line in norm.lower(x).as_text().splitlines() if "constant" in line]

    assert constants(0.1) == constants(0.1) != constants(0.2)


def training_step(layer, mesh, dtype, shape, backend="auto"):
    """The step, and its arguments' shapes. The weights are split as `Shards` would split them."""
    specs = Shards(layer, mesh, heads="model").weight_specs()
    weights = jax.eval_shape(lambda: layer.init_weights(jax.random.key(0), dtype=dtype))

    def on_mesh(x, spec):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    def loss(weights, x, ids):
        dense = functools.partial(layer.dense, segment_ids=ids, backend=backend)
        return jax.checkpoint(dense)(weights, x).astype(F32).var()

    x, ids = jax.ShapeDtypeStruct((*shape, layer.hidden), dtype), jax.ShapeDtypeStruct(shape, "i4")
    arrays = jax.tree.map(on_mesh, (weights, x, ids), (specs, P("data"), P("data")))
    return jax.value_and_grad(loss, (0, 1)), arrays


@pytest.mark.covering
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    "name",
    cases([name for name in small.LAYERS if name != "Inkling"], spare=["KDA", "sliding MLA"]),
)
def test_a_training_step_on_packed_rows_equals_the_unsharded_one(name, kind):
    backend = "pallas" if name in ("GQA", "Mamba-2") else "xla"
    layer, mesh = small.LAYERS[name], mesh_of(kind, data=2, model=2)
    step, shapes = training_step(layer, mesh, F32, (2, 20), backend)
    x = normal(np.random.default_rng(0), 2, 20, small.HIDDEN)
    arrays = small.weights(layer), x, np.int32(np.arange(40).reshape(2, 20) // 13)
    with jax.set_mesh(mesh):
        compiled = quick_jit(step).lower(*shapes).compile()
    assert_only_sums_cross(compiled)
    got = compiled(*jax.device_put(arrays, jax.tree.map(lambda x: x.sharding, shapes)))
    assert_trees_close(got, quick_jit(training_step(layer, mesh, F32, (2, 20), "xla")[0])(*arrays))


LARGE = {
    "attention": Attention(hidden=1024, heads=16, kv_heads=4, dim=128, rope=Rope(dim=128)),
    "delta": GatedDeltaNet(hidden=1024, heads=16, key_heads=8, key_dim=128, value_dim=128),
    "ssd": Mamba2(hidden=1024, heads=32, dim=64, state=128, groups=8),
}


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *only(pytest.mark.slow, ("ssd", AxisType.Explicit), ("attention", AxisType.Auto)),
        *only(
            [pytest.mark.slow, pytest.mark.spare],
            *(("delta", kind) for kind in (AxisType.Auto, AxisType.Explicit)),
            ("ssd", AxisType.Auto),
            ("attention", AxisType.Explicit),
        ),
    ],
)
def test_compiled_for_four_h100s_a_training_step_gathers_nothing(name, kind):
    mesh = mesh_of(kind, devices=offline.devices(offline.H100, 4), data=2, model=2)
    step, shapes = training_step(LARGE[name], mesh, BF16, (4, 1024))
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(*shapes).compile()
    assert_only_sums_cross(compiled)
    assert all(kernel in compiled.as_text() for kernel in (f"hopper_{name}", "triton_kernel_call"))
