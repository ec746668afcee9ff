"""Sequences and batches that are split over devices."""

import jax
import numpy as np
from jax import P

from tests.layers import small
from tests.layers.stepping import LENGTHS, pack, plan_for

# For each of two shards of requests: a prefill, and then a mixed batch that reads the cache.
SCHEDULES = (((19, 1, 0), (40, 1, 29)), ((3, 4, 30), (1, 0, 2)))


def steps(capacity, **more):
    """Each step's rows and plans, for each shard."""
    for step in range(2):
        xs, plans = [], []
        for seed, schedule in enumerate(SCHEDULES):
            new, computed = schedule[step], schedule[0] if step else (0,) * len(LENGTHS)
            xs.append(np.nan_to_num(pack(small.sequences(seed), new, computed, capacity)))
            flags = {name: [step > 0 and 0 < n <= 2 for n in new] for name in more}
            plans.append(plan_for(new, computed, capacity, **flags))
        yield xs, plans


def cut(case, arrays, backend, mesh):
    specs = {key: P(None, "time") if key in case.tokens else P() for key in arrays}
    return jax.shard_map(
        case.on(backend, sequence_axis="time"),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=[P(None, "time"), P()],
    )


def wide(arrays):
    return {key: x.astype(np.float64) for key, x in arrays.items()}
