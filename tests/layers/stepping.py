"""Feeds sequences through a layer's planned step, in ragged batches."""

import dataclasses
import functools

import jax
import numpy as np

import recurrent_jax as rj
from tests.support import ON_GPU, pad_rows, page_table, row_slices

LENGTHS = (70, 5, 33)
MIXED = rj.Capacity(
    **{"tokens": 112, "requests": 4, "slots": 6},
    **{"pages": 12, "page_size": 16, "pages_per_request": 5},
    **{"conv_pages": 32, "conv_page_size": 4, "conv_pages_per_request": 18, "conv_width": 4},
)
DECODE = dataclasses.replace(MIXED, tokens=4, tokens_per_request=1)
WHOLE = (LENGTHS,)
# Chunks of uneven sizes beside decodes and empty requests, and then decodes alone.
CHUNKED = ((19, 1, 0), (2, 1, 29), (46, 0, 1), (1, 1, 1), (1, 1, 1), (1, 1, 1))


def plan_for(new, computed, capacity, **more):
    rng = np.random.default_rng(0)
    return rj.plan_batch(
        new,
        computed=computed,
        slots=[4, 0, 2],
        page_table=page_table(rng, LENGTHS, 16, 12),
        conv_table=page_table(rng, LENGTHS, 4, 32),
        capacity=capacity,
        **more,
    )


def dirty_cache(layer, **options):
    shapes = jax.eval_shape(lambda: layer.init_cache(MIXED, **options))
    return {name: np.full(x.shape, np.nan, x.dtype) for name, x in shapes.items()}


def pack(sequences, new, computed, capacity):
    rows = [x[start : start + n] for x, start, n in zip(sequences, computed, new, strict=True)]
    return pad_rows(np.concatenate(rows), capacity.tokens)


def quick_jit(function, **options):
    """These programs are so small that on a CPU, optimising them is most of their time."""
    effort = None if ON_GPU else {"xla_backend_optimization_level": 0}
    return jax.jit(function, compiler_options=effort, **options)


@functools.cache
def jitted_step(layer, backend):
    return quick_jit(functools.partial(layer.step, backend=backend))


@functools.cache
def jitted_dense(layer):
    return quick_jit(layer.dense)


def serve(step, weights, cache, sequences, schedule):
    """Each sequence's outputs, and the cache."""
    computed, outputs = np.zeros(len(sequences), int), [[] for _ in sequences]
    for new in schedule:
        capacity = DECODE if max(new) == 1 else MIXED
        x = pack(sequences, new, computed, capacity)
        y, cache = step(weights, x, cache, plan_for(new, computed, capacity))
        for output, rows in zip(outputs, row_slices(new), strict=True):
            output.append(np.asarray(y)[rows])
        computed += new
    return [np.concatenate(output) for output in outputs], cache
