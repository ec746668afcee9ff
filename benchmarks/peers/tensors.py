"""The peers' inputs, as torch tensors on the GPU."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

Run: TypeAlias = Callable[[], Any]


def normal(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, device="cuda").to(dtype)


def negative(*shape: int) -> Any:
    return -torch.rand(shape, device="cuda")


def ints(values: Iterable[int]) -> Any:
    return torch.tensor(list(values), device="cuda", dtype=torch.int32)


def offsets(lengths: Iterable[int]) -> Any:
    return ints(itertools.accumulate(lengths, initial=0))


def scattered(count: int) -> Any:
    """Slots or pages from 1 to `count`, in random order. vLLM reserves 0."""
    return (torch.randperm(count, device="cuda") + 1).int()
