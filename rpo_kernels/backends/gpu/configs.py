"""Kernel configurations by architecture. `benchmarks.tools.sweep_kernels` finds them, so no call is spent on tuning."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

import torch

from . import triton_compat

# These have no matrix cores. Triton fails on their matmuls, on some by aborting the process, so it is not even tried.
_AMD_WITHOUT_MATRIX_CORES = re.compile(r"gfx(8|90[0-79c]|10)")


@dataclass(frozen=True)
class TileConfig:
    tokens: int
    entries: int
    channels: int
    warps: int
    stages: int
    # "pointers" and "tma" are how `project_kernel` loads. "hopper" is `hopper_kernel`, whose warpgroups
    # hold 64 tokens each: they take turns on tiles of 64, and share tiles of 128.
    kind: Literal["pointers", "tma", "hopper"] = "pointers"
    parts: int = 1  # pieces in which "hopper" finishes a tile: 2 or 4
    group_tokens: int = 2304  # at most this many share one pass over the weight

    @property
    def width(self) -> int:
        """Entries that share a lift."""
        return self.entries // self.parts


@dataclass(frozen=True)
class EightBitConfig:
    """The 8-bit path's kernel, and the sizes from which it gains a quarter: see `benchmarks.eight_bit`."""

    tile: TileConfig
    least_tokens: int = 1  # Quantising the head costs the same for any number.
    least_channels: int = 0
    least_products: float = 0  # N x V x H
    least_workspace: int = 0  # Narrow slices pass over the hidden gradient too often.

    def is_faster(self, tokens: int, entries: int, channels: int, workspace: int) -> bool:
        return (
            tokens >= self.least_tokens
            and channels >= self.least_channels
            and tokens * entries * channels >= self.least_products
            and workspace >= self.least_workspace
        )


@dataclass(frozen=True)
class Architecture:
    target: tuple[str, int | str, int]  # Triton's backend, architecture and warp size
    shared_kib: int  # what one program may use
    sixteen_bit: dict[int, TileConfig]  # by the least H that each serves, ascending; of one width
    float32: TileConfig = TileConfig(64, 64, 32, warps=4, stages=2)
    capped: TileConfig | None = None  # in place of `sixteen_bit` under a softcap, whose epilogue is heavier
    eight_bit: EightBitConfig | None = None

    def config(self, dtype: torch.dtype, channels: int, capped: bool, stores: bool = False) -> TileConfig:
        """A pass that stores nothing takes the first of `sixteen_bit`: it has L2's bandwidth to itself."""
        if dtype == torch.float32:
            return self.float32
        if capped and self.capped:
            return self.capped
        return [config for least, config in self.sixteen_bit.items() if least <= (channels if stores else 0)][-1]


_SMALL = {0: TileConfig(128, 128, 32, warps=8, stages=4)}
_HOPPER = Architecture(
    ("cuda", 90, 32),
    227,
    {
        0: TileConfig(64, 256, 64, warps=4, stages=4, kind="hopper", parts=2, group_tokens=1152),
        2560: TileConfig(128, 256, 64, warps=4, stages=4, kind="hopper", parts=2),
    },
    TileConfig(128, 64, 32, warps=8, stages=3, kind="tma"),
    TileConfig(64, 256, 64, warps=4, stages=4, kind="hopper", parts=4),
    EightBitConfig(
        TileConfig(64, 256, 128, warps=4, kind="hopper", stages=4, parts=4),
        least_channels=2048,
        least_tokens=4096,
        least_products=2e12,
        least_workspace=2**28,
    ),
)

ARCHITECTURES = {
    "sm_80": Architecture(("cuda", 80, 32), 163, {0: TileConfig(128, 128, 64, warps=8, stages=3)}),
    "sm_86": Architecture(("cuda", 86, 32), 99, _SMALL),  # also any card that is not listed
    "sm_89": Architecture(("cuda", 89, 32), 99, _SMALL),
    "sm_90": _HOPPER,
    "sm_90 without Gluon": replace(
        _HOPPER, capped=None, eight_bit=None, sixteen_bit={0: TileConfig(128, 128, 64, warps=8, stages=3, kind="tma")}
    ),
    "sm_100": Architecture(("cuda", 100, 32), 227, {0: TileConfig(128, 128, 64, warps=8, stages=3, kind="tma")}),
    "sm_120": Architecture(("cuda", 120, 32), 99, _SMALL),
    "gfx942": Architecture(("hip", "gfx942", 64), 64, {0: TileConfig(128, 128, 64, warps=4, stages=2)}),
}


def get_architecture(device: torch.device) -> Architecture | None:
    """None where the library's matmul serves better than Triton, or Triton does not run."""
    if device.type != "cuda":
        return (
            ARCHITECTURES["sm_90 without Gluon"] if device.type == "cpu" and triton_compat.is_interpreting() else None
        )
    if torch.version.hip:
        name = torch.cuda.get_device_properties(device).gcnArchName
        return None if _AMD_WITHOUT_MATRIX_CORES.match(name) else ARCHITECTURES["gfx942"]
    major, minor = torch.cuda.get_device_capability(device)
    # Gluon's interface still changes from release to release.
    if major == 9 and not triton_compat.is_checked():
        return ARCHITECTURES["sm_90 without Gluon"]
    return ARCHITECTURES.get(f"sm_{major}{minor}", ARCHITECTURES["sm_86"]) if major >= 8 else None
