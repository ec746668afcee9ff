"""The peers that `make bench` cannot run, where one of them is the fastest known.

Each was timed in a run of its own, on an H100 80GB HBM3, with this benchmark's timer and shapes.
"""

from typing import NamedTuple


class Quote(NamedTuple):
    peer: str
    version: str
    us: float
    work: str = ""  # How its work differs from ours, if it does.


_FA4 = "FlashAttention-4", "4.0.0b43"

QUOTED = {
    "gdn_prefill/8x2k": Quote("FlashInfer", "0.7.8", 295),
    "gdn_prefill/1x16k": Quote("FlashQLA", "0.1.3", 484, "its approximate split forced on"),
    "flash_attention/swa513-8x2k": Quote(*_FA4, 840),
    "flash_attention/swa4096-1x16k": Quote(*_FA4, 1394),
    "flash_attention/causal-8x2k": Quote("flash-attn3-jax", "0.2.3", 479),
    "backward/kda-8x2k": Quote("cuDNN", "frontend 1.35.1", 3511, "given activated inputs"),
    "backward/gdn-8x2k": Quote("FlashQLA", "0.1.3", 1863),
    "backward/swa513-8x2k": Quote(*_FA4, 6417),
    "float32/attention-8x2k": Quote("`jax.nn`", "JAX 0.11.2", 9721, "TF32 products"),
}
