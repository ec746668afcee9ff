"""Each peer's call for a workload, on inputs like those in `benchmarks/workloads.py`."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.cliffs.cases import CASES
from benchmarks.lengths import LENGTHS
from benchmarks.peers.attention import (
    mla_decode,
    mla_prefill,
    packed,
    paged,
    qkvr_prep,
    rel_attention,
    sparse_mla,
)
from benchmarks.peers.recurrent import (
    conv,
    gdn_prefill,
    kda_decode,
    kda_prefill,
    recoverssm,
    ssd_decode,
    ssd_prefill,
    state_passing,
)
from benchmarks.peers.shaped import on_flash_attention_3, on_flash_mla
from benchmarks.peers.tensors import Run
from benchmarks.peers.training import delta_rule
from benchmarks.shapes import SHAPES

_EVEN, _LONG, _RAGGED = LENGTHS["8x2k"], LENGTHS["1x16k"], LENGTHS["ragged"]

PEERS: dict[str, tuple[str, Callable[[], Run]]] = {
    "conv/prefill-8x2k": ("vllm", partial(conv, _EVEN)),
    "conv/decode-b256": ("vllm", partial(conv, [1] * 256)),
    **{f"ssd_prefill/{name}": ("vllm", partial(ssd_prefill, n)) for name, n in LENGTHS.items()},
    "ssd_state_passing/8x16": ("vllm", state_passing),
    "ssd_decode/b8": ("vllm", partial(ssd_decode, 8)),
    "ssd_decode/b256": ("vllm", partial(ssd_decode, 256)),
    **{f"kda_prefill/{name}": ("flashkda", partial(kda_prefill, n)) for name, n in LENGTHS.items()},
    "gdn_prefill/8x2k": ("fla", partial(gdn_prefill, _EVEN)),
    "kda_decode/b8": ("vllm", partial(kda_decode, 8)),
    "kda_decode/b256": ("vllm", partial(kda_decode, 256)),
    "recoverssm/verify-b128x4": ("vllm", partial(recoverssm, 128, 4, commit=False)),
    "recoverssm/commit-b128x4": ("vllm", partial(recoverssm, 128, 4, commit=True)),
    "flash_attention/swa513-8x2k": ("fa3", partial(packed, _EVEN, 64, 64, 256, 513)),
    "flash_attention/swa513-ragged": ("fa3", partial(packed, _RAGGED, 64, 64, 256, 513)),
    "flash_attention/swa4096-1x16k": ("fa3", partial(packed, _LONG, 32, 8, 128, 4096)),
    "flash_attention/causal-8x2k": ("fa3", partial(packed, _EVEN, 32, 8, 128, None)),
    "paged_attention/prefill-4x2k": ("fa3", partial(paged, [2048] * 4, 2048)),
    "paged_attention/decode-b32": ("fa3", partial(paged, [1] * 32, 8192)),
    "paged_attention/decode-b2-128k": ("fa3", partial(paged, [1] * 2, 131072)),
    "mla_prefill/8x2k": ("vllm-steps", partial(mla_prefill, _EVEN)),
    "mla_decode/b8x1": ("vllm", partial(mla_decode, 8, 1)),
    "mla_decode/b128x1": ("vllm", partial(mla_decode, 128, 1)),
    "mla_decode/b128x2": ("vllm", partial(mla_decode, 128, 2)),
    "sparse_mla/b128": ("flashmla", partial(sparse_mla, 128)),
    "qkvr_prep/decode-b32": ("vllm", partial(qkvr_prep, 32, 1, 101)),
    "qkvr_prep/prefill-4x2k": ("vllm", partial(qkvr_prep, 4, 2048, 2048)),
    "rel_attention/prefill-4x2k": ("vllm-triton", partial(rel_attention, [2048] * 4, 2048)),
    "rel_attention/decode-b32": ("vllm-triton", partial(rel_attention, [1] * 32, 8192)),
    "backward/kda-8x2k": ("fla", partial(delta_rule, "bounded")),
    "backward/kda-8x2k-softplus": ("fla", partial(delta_rule, "softplus")),
    "backward/gdn-8x2k": ("fla", partial(delta_rule, "scalar")),
    **{name: ("fa3", partial(on_flash_attention_3, x)) for name, x in (SHAPES | CASES).items()},
}
# Where two peers are timed, the faster counts.
SECOND_PEERS: dict[str, tuple[str, Callable[[], Run]]] = {
    name: ("flashmla", partial(on_flash_mla, x)) for name, x in SHAPES.items() if x.is_latent
}


def fill_the_cache(name: str) -> None:
    """Runs a peer once. Triton keeps its compiled kernels on disk."""
    with torch.no_grad():
        PEERS[name][1]()()
