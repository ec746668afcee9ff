"""Unpacks the peers' kernels from their wheels: `python -m benchmarks.peers.fetch`.

Only the files that the benchmark calls are kept, so none of vLLM's dependencies is needed but torch
(2.11 or newer, for CUDA 13), Triton and einops. The folder can be copied to a host with no network.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

FOLDER = Path(os.environ.get("PEERS", ".peers"))
VERSIONS = {"vllm": "0.35.0", "fla-core": "0.6.2", "jax-linear-attention": "0.1.0"}
_PARTS = (
    "fla/",
    "jla/",
    "vllm/_flashkda_C",
    "vllm/_flashmla_C",
    "vllm/models/dots3_note/nvidia/attention.py",
    "vllm/models/inkling/amd/ops/fa4_rel_attention.py",
    "vllm/models/inkling/amd/ops/rel_attention_decode.py",
    "vllm/models/inkling/nvidia/ops/qkvr_prep.py",
    "vllm/third_party/flashmla/",
    "vllm/models/kimi_k3/nvidia/ops/",
    "vllm/third_party/flash_linear_attention/",
    "vllm/model_executor/layers/mamba/",
    "vllm/model_executor/warmup/jit_warmup",
    "vllm/triton_utils/",
    "vllm/utils/math_utils.py",
    "vllm/vllm_flash_attn/_vllm_fa3_C",
    "vllm/vllm_flash_attn/flash_attn_interface.py",
)


def fetched() -> bool:
    return (FOLDER / "vllm" / "triton_utils").is_dir()


def main() -> None:
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    platform = ["--python-version=3.12", "--platform=manylinux_2_28_x86_64"]
    pins = [f"{name}=={version}" for name, version in VERSIONS.items()]
    with tempfile.TemporaryDirectory() as wheels:
        subprocess.run([*download, *platform, "-d", wheels, *pins], check=True)
        for wheel in Path(wheels).glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(FOLDER, [n for n in archive.namelist() if n.startswith(_PARTS)])
    print(f"The peers are in {FOLDER}")


if __name__ == "__main__":
    main()
