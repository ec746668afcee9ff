"""One of two processes with two devices each. It is imported once they are connected."""

import jax
import numpy as np
from jax import P
from jax.experimental.multihost_utils import process_allgather

import recurrent_jax as rj
from tests.layers import small
from tests.layers.stepping import MIXED
from tests.transforms.cases import CASES, assert_trees_close
from tests.transforms.meshes import mesh_of
from tests.transforms.shards import cut, steps, wide


def put(mesh, tree, spec):
    return jax.device_put(tree, jax.NamedSharding(mesh, spec))


def check_sequences():
    mesh = mesh_of(time=4)
    for name in ("ssd", "kda"):
        case = CASES[name]()
        results = jax.jit(cut(case, case.arrays, "xla", mesh))(put(mesh, case.arrays, P()))
        assert_trees_close(process_allgather(results, tiled=True), case.oracle(wide(case.arrays)))


def check_layer():
    """The heads lie in different processes."""
    layer, mesh = small.LAYERS["Mamba-2"], mesh_of(model=2, data=2)
    shards, weights = (
        rj.layers.Shards(layer, mesh, heads="model", requests="data"),
        small.weights(layer),
    )
    step = jax.shard_map(
        shards.local.step,
        mesh=mesh,
        in_specs=(shards.weight_specs(), P("data"), shards.cache_specs(), P("data")),
        out_specs=(P("data"), shards.cache_specs()),
    )
    xs, plans = next(steps(MIXED))
    x, plan = put(mesh, (np.concatenate(xs), rj.join_plans(plans)), P("data"))
    results = jax.jit(step)(shards.place(weights), x, shards.init_cache(MIXED), plan)
    alone = [
        jax.jit(layer.step)(weights, x, layer.init_cache(MIXED), plan)
        for x, plan in zip(xs, plans, strict=True)
    ]
    assert_trees_close(
        process_allgather(results, tiled=True), jax.tree.map(lambda *x: np.concatenate(x), *alone)
    )


assert (jax.device_count(), jax.local_device_count()) == (4, 2)
check_sequences()
check_layer()
print("equal")
