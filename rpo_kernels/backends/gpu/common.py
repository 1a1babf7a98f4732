"""What the kernels share."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from ..contract import Field

LIFT, TOTAL, PEAK, GAPS, WEIGHTED_GAPS, SQUARES = (tl.constexpr(field.value) for field in Field)
# int8 has no statistics. Under a cap, this place holds the sum of what is stored of E, before it is rounded.
STORED_TOTAL = GAPS


def kernel(jit: Callable[..., Any], aligned: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Any]:
    """Specialise on nothing but the constants and the alignment of the named tensors, so lengths compile nothing."""

    def decorate(function: Callable[..., None]) -> Any:
        free = [name for name in inspect.signature(function).parameters if name.islower() and name not in aligned]
        return jit(function, do_not_specialize=free)

    return decorate


@triton.jit
def activate(projections, squash, CAPPED: tl.constexpr, APPROXIMATE: tl.constexpr):
    """The hardware's own tanh is good to three digits only, which a cap of 30 would turn into errors of 0.01."""
    if CAPPED:
        x = projections * squash
        root = tl.rsqrt(tl.exp2(projections * (squash * 2.8853900817779268)) + 1)  # cheaper than a division
        projections = tl.fma(root, -2 * root, 1.0)
        if not APPROXIMATE:  # That is off by 2e-7, which is much of a small value.
            projections = tl.where(tl.abs(x) < 0.04, tl.fma(x * x, x * (-1 / 3), x), projections)
    return projections


@triton.jit
def stagger(entries):
    """In fp8, an entry's E is times this and its row of the head divided by it. The factors cover an octave.

    Near-equal rows, such as a model's reserved tokens, would otherwise all round the same way.
    """
    return ((entries % 32 * 13 % 32).to(tl.float32) + 32.5) / 48


@triton.jit
def locate(tile, tile_grid, BLOCK_T: tl.constexpr, BLOCK_V: tl.constexpr):
    """A tile's first token and entry. A group of token tiles stays in L2 while the weight streams past it."""
    token_tiles, entry_tiles, group_size = tile_grid
    first = tile // (group_size * entry_tiles) * group_size
    size = tl.minimum(token_tiles - first, group_size)
    within = tile - first * entry_tiles
    return (first + within % size) * BLOCK_T, within // size * BLOCK_V


@triton.jit
def power_of_two(exponent):
    """Exact for whole exponents up to 127, and 0 below -126."""
    return ((tl.maximum(exponent, -127.0).to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)
