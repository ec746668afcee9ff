"""The token mixers of real models, as frozen configs whose methods are pure functions."""

from recurrent_jax.layers.attention import Attention
from recurrent_jax.layers.base import Layer
from recurrent_jax.layers.delta import KDA, GatedDeltaNet
from recurrent_jax.layers.indexer import Indexer
from recurrent_jax.layers.inkling import Inkling
from recurrent_jax.layers.loading.pretrained import Pretrained
from recurrent_jax.layers.loading.recipes import Recipe, Source
from recurrent_jax.layers.mamba2 import Mamba2
from recurrent_jax.layers.mla import MLA
from recurrent_jax.layers.rope import Rope
from recurrent_jax.layers.shards import Shards
from recurrent_jax.layers.weights import Parameter

__all__ = [
    "KDA",
    "MLA",
    "Attention",
    "GatedDeltaNet",
    "Indexer",
    "Inkling",
    "Layer",
    "Mamba2",
    "Parameter",
    "Pretrained",
    "Recipe",
    "Rope",
    "Shards",
    "Source",
]
