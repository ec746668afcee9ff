"""Lets vLLM's kernel modules be imported, unchanged, without the engine around them.

An engine module that was not fetched becomes a stand-in, which answers the few facts that the
kernels ask about a Hopper GPU, and is otherwise inert.
"""

import contextlib
import functools
import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch
import triton
import triton.language
from triton.language.extra import libdevice

from benchmarks.peers.fetch import FOLDER

_BASE_CLASSES = ("Backend", "Builder", "Exporter", "Impl", "Kernel", "Metadata", "Op")


class _Hopper:
    def __getattr__(self, name: str) -> Callable[..., bool]:
        return lambda *_, **__: name in ("is_cuda", "is_cuda_alike", "is_arch_support_pdl")

    def has_device_capability(self, capability: int) -> bool:
        return capability <= 90

    def is_device_capability(self, capability: int) -> bool:
        return capability == 90

    def get_device_name(self, index: int = 0) -> str:
        return str(torch.cuda.get_device_name(index))


def _to_device(data: Any, device: Any, dtype: Any = None) -> Any:
    return torch.as_tensor(data, dtype=dtype).to(device)


_FACTS: dict[str, Any] = {
    "HAS_TRITON": True,
    "NULL_BLOCK_ID": 0,
    "PAD_SLOT_ID": -1,
    "VLLM_TUNED_CONFIG_FOLDER": None,
    "async_tensor_h2d": _to_device,
    "aux_stream": functools.cache(torch.cuda.Stream),
    "current_platform": _Hopper(),
    "get_device_name_as_file_name": lambda: _Hopper().get_device_name().replace(" ", "_"),
    "gpu_sync_allowed": lambda *_, **__: contextlib.nullcontext(),
    "is_conv_state_dim_first": lambda: False,
    "is_workspace_manager_initialized": lambda: False,
    "on_gfx950": lambda: False,
    "tensor_descriptor_compatible": lambda *_: False,
    "tl": triton.language,
    "tldevice": libdevice,
    "triton": triton,
    "use_tensor_descriptor": lambda *_: False,
}


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _FACTS:
            return _FACTS[name]
        if name.startswith("_"):
            raise AttributeError(name)
        if name[0].isupper() and name.endswith(_BASE_CLASSES):
            return type(name, (), {"__class_getitem__": classmethod(lambda cls, _: cls)})
        return MagicMock(name=name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "vllm" or name.endswith("_fa2_C"):
            return None
        place = FOLDER.resolve().joinpath(*name.split("."))
        if any(place.parent.glob(f"{place.name}.*")) and not name.endswith("mamba_utils"):
            return None
        spec = ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = [str(place)]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A stand-in has no code."""


def install() -> None:
    sys.path.insert(0, str(FOLDER.resolve()))
    sys.meta_path.insert(0, _Finder())
