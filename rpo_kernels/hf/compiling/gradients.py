"""The static tensors into which every captured backward pass accumulates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ...torch_compat import zero_tensors


class GradientBuffers:
    """While attached, each buffer is its parameter's `.grad`. Otherwise a replay hands autograd copies of them."""

    def __init__(self) -> None:
        self.is_attached = False
        self._buffers: dict[nn.Parameter, Tensor] = {}
        self._are_zero = False

    def attach(self) -> None:
        """Make the buffers the parameters' gradients, with their current values."""
        self.is_attached, self._are_zero, missing = True, True, []
        for weight, buffer in self._buffers.items():
            if weight.grad is not None:
                self._are_zero = False
                weight.grad = buffer if weight.grad is buffer else buffer.copy_(weight.grad)
            elif weight.requires_grad:
                weight.grad = buffer
                missing.append(buffer)
        zero_tensors(missing)

    def detach(self) -> None:
        self.is_attached = False

    def mark_written(self) -> None:
        """Note that a backward pass may have added to the attached buffers."""
        self._are_zero = False

    def clear(self) -> None:
        self._buffers = {}

    def get_buffers(self, weights: Iterable[nn.Parameter]) -> list[Tensor]:
        """Return the buffer of each weight, and create those that are missing."""
        buffers = []
        for weight in weights:
            if weight not in self._buffers:
                if self.is_attached and weight.grad is not None:
                    self._buffers[weight], self._are_zero = weight.grad, False
                else:
                    self._buffers[weight] = torch.zeros_like(weight)
                if self.is_attached:
                    weight.grad = self._buffers[weight]
            buffers.append(self._buffers[weight])
        return buffers

    @contextmanager
    def borrow(self, buffers: list[Tensor]) -> Iterator[None]:
        """Zero `buffers` for a verification replay. Accumulated gradients wait on the host meanwhile."""
        saved = [buffer.to("cpu", copy=True) for buffer in buffers] if self.is_attached and not self._are_zero else []
        zero_tensors(buffers)
        try:
            yield
        finally:
            zero_tensors(buffers)
            for buffer, values in zip(buffers, saved, strict=False):
                buffer.copy_(values)
