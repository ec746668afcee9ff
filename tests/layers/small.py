"""One small layer of each kind, with weights and inputs."""

import jax
import numpy as np

from recurrent_jax.layers import KDA, MLA, Attention, GatedDeltaNet, Indexer, Inkling, Mamba2, Rope
from tests.layers.stepping import LENGTHS

HIDDEN = 32
HEADS = {"hidden": HIDDEN, "heads": 4, "kv_heads": 2, "dim": 16}
LATENT = {"hidden": HIDDEN, "heads": 4, "rank": 32, "nope_dim": 16, "rope_dim": 16, "v_dim": 16}
LATENT |= {"q_rank": 24, "rope": Rope(dim=16)}
LAYERS = {
    "Mamba-2": Mamba2(hidden=HIDDEN, heads=4, dim=16, state=16, groups=2),
    "KDA": KDA(hidden=HIDDEN, heads=2, key_dim=16, value_dim=16),
    "Gated DeltaNet": GatedDeltaNet(hidden=HIDDEN, heads=4, key_heads=2, key_dim=16, value_dim=16),
    "GQA": Attention(**HEADS, rope=Rope(dim=8), qk_norm=True, gated=True),
    "sliding MLA": MLA(**LATENT, window=9),
    "sparse MLA": MLA(**LATENT, indexer=Indexer(heads=32, dim=16, top_k=12, rope=Rope(dim=8))),
    "Inkling": Inkling(**HEADS, extent=20, features=4, log_floor=8),
}


def weights(layer, seed=0):
    """Gains and biases are random too, and decays are slow enough for a lost state to show."""
    rng = np.random.default_rng(seed)

    def draw(name, like):
        x = rng.standard_normal(like.shape, np.float32)
        if not x.ndim:  # A cache's scale.
            return np.asarray(0.1, np.float32)
        return x / np.float32(len(x) ** 0.5) if x.ndim > 1 else x / 2 + np.float32(offset(name))

    def offset(name):
        return -3 if "log" in name else 1 if "norm" in name else 0

    shapes = jax.eval_shape(layer.init_weights, jax.random.key(0))
    return {name: draw(name, like) for name, like in shapes.items()}


def sequences(seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((n, HIDDEN), np.float32) for n in LENGTHS]
