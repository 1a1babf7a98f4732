"""Runs the modules that mix tokens outside the attention interface, such as recurrent layers, on a packed row.

The start-up check finds those modules and gives each one of two routes:

    kernels     only its convolution and its scan are replaced, so that its projections stay packed (`kernels`)
    unpacked    the whole module runs on whole sequences, which needs nothing from the architecture (`unpacked`)
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from torch import nn

from ...packing import Segments
from ...torch_compat import mark_dynamic
from ..patches import ForwardWrapper
from ..wrappers import Forward, is_sharded
from .kernels import KernelRoute, run_with_kernels
from .unpacked import UnpackedRoute, run_unpacked

MixerRoute = KernelRoute | UnpackedRoute


@dataclass(frozen=True)
class Mixers:
    routes: Mapping[str, MixerRoute]  # by module path

    @property
    def unpacked_paths(self) -> list[str]:
        return [path for path, route in self.routes.items() if isinstance(route, UnpackedRoute)]

    @property
    def capture_unsupported_reason(self) -> str | None:
        """Return why a CUDA graph for one token count cannot serve every batch. A convolution alone allows it."""
        if any(isinstance(route, UnpackedRoute) or route.has_scan for route in self.routes.values()):
            return "its token mixers run on whole sequences, whose lengths differ in every batch"
        return None

    def build_wrappers(self, model: nn.Module, segments: Segments, padded_width: int) -> dict[str, ForwardWrapper]:
        layout = segments, padded_width, bool(self.unpacked_paths) and is_sharded(model)
        for tensor in segments if self.routes else ():
            mark_dynamic(tensor, tensor.ndim - 1)
        return {
            path: partial(_wrap_unpacked, route, layout)
            if isinstance(route, UnpackedRoute)
            else partial(_wrap_kernels, route, segments)
            for path, route in self.routes.items()
        }


def _wrap_unpacked(route: UnpackedRoute, layout: tuple[Segments, int, bool], forward: Forward) -> Forward:
    return partial(run_unpacked, forward, route, *layout)


def _wrap_kernels(route: KernelRoute, segments: Segments, forward: Forward) -> Forward:
    return partial(run_with_kernels, forward, route, segments)
