"""Finds the scored tokens.

Their number decides every later shape, so the host has to see the labels once. It then does all the index work
and the checks itself, in NumPy, whose calls cost a fraction of torch's while the device is idle.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..checks import check_labels, check_positive_int, check_type, unwrap_tensor
from ..torch_compat import to_device

DEFAULT_BUCKET = 128
INDEX_FIELDS = 6  # `ScoredTokens` starts with this many tensors


class Selection(NamedTuple):
    """What the head needs of `ScoredTokens` for one kind of result: each token's value, or each sequence's sum."""

    sources: Tensor  # [N]
    targets: Tensor  # [N]
    slots: Tensor  # [N] flat position in a result of `shape`. A filler's is one past the end
    bounds: Tensor | None  # where the result holds sums
    shape: tuple[int, ...]
    has_filler: bool

    def part(self, tokens: slice) -> Selection:
        return self._replace(sources=self.sources[tokens], targets=self.targets[tokens], slots=self.slots[tokens])

    def scatter(self, values: Tensor) -> Tensor:
        """The first N values to `shape`, with 0 where nothing is scored."""
        values = values[: self.slots.shape[0]]
        if not self.has_filler:
            result = values.new_zeros(self.shape)
            result.view(-1).index_copy_(0, self.slots, values)
            return result
        flat = values.new_zeros(math.prod(self.shape) + 1).index_copy_(0, self.slots, values)
        return flat[:-1].view(self.shape).clone()  # An autograd function's result cannot be changed if it is a view.

    def token_gradients(self, grad_result: Tensor) -> Tensor:
        """[N] each token's share of the result's gradient. A filler's is 0."""
        flat = grad_result.reshape(-1)
        return (pad(flat, (0, 1)) if self.has_filler else flat).index_select(0, self.slots)


class ScoredTokens(NamedTuple):
    """The tokens that a batch scores, as `select_tokens` finds them. Filler tokens follow them, up to a length N.

    Positions count through the flattened labels. There are S sequences: the labels' rows, or those of `cu_seqlens`.
    """

    sources: Tensor  # [N] the position of the hidden state that predicts each token; 0 for a filler
    targets: Tensor  # [N] each token's id; -1 for a filler
    positions: Tensor  # [N] the position of its label; one past the last for a filler
    sequences: Tensor  # [N] the sequence that it belongs to; S for a filler
    bounds: Tensor  # [S + 1] each sequence's first token, and then the number of tokens without the filler
    counts: Tensor  # [S] each sequence's number of tokens
    shape: tuple[int, ...]  # of the labels
    vocab_size: int  # every target is below it
    has_filler: bool  # False only where the bucket is 1

    @property
    def device(self) -> torch.device:
        return self.targets.device

    def to(self, device: torch.device | str, non_blocking: bool = True) -> ScoredTokens:
        """The same tokens on `device`, in one transfer. On CUDA the host never waits, whatever `non_blocking` is."""
        if self.device == torch.device(device):
            return self
        indices = self._indices()
        moved = to_device(torch.cat(indices), device).split_with_sizes([len(part) for part in indices])
        return ScoredTokens._make((*moved, *self[INDEX_FIELDS:]))

    def copy_(self, other: ScoredTokens) -> ScoredTokens:
        """Overwrite these tensors with another batch's, such as before the replay of a CUDA graph that reads them."""
        check_type("other", other, ScoredTokens)
        if other._describe() != self._describe():
            raise ValueError(f"other must have {self._describe()}, as these do, but it has {other._describe()}")
        for own, new in zip(self._indices(), other.to(self.device)._indices(), strict=True):
            own.copy_(new)
        return self

    def gather(self, hidden: Tensor) -> Tensor:
        """[..., H] to the rows [N, H] that predict the tokens. A filler's row is 0."""
        rows = gather_rows(hidden, self.sources)
        return rows.masked_fill((self.targets < 0)[:, None], 0) if self.has_filler else rows

    def scatter(self, values: Tensor) -> Tensor:
        """[N] to the labels' shape, with 0 where nothing is scored."""
        return self.by_position().scatter(values)

    def by_position(self) -> Selection:
        return Selection(self.sources, self.targets, self.positions, None, self.shape, self.has_filler)

    def by_sequence(self) -> Selection:
        shape = (self.counts.shape[0],)
        return Selection(self.sources, self.targets, self.sequences, self.bounds, shape, self.has_filler)

    def _indices(self) -> tuple[Tensor, ...]:
        return self.sources, self.targets, self.positions, self.sequences, self.bounds, self.counts

    def _describe(self) -> str:
        return (
            f"room for {len(self.targets)} tokens {'with' if self.has_filler else 'without'} filler, "
            f"{len(self.counts)} sequences, labels of shape {list(self.shape)} and a vocabulary of {self.vocab_size}"
        )


@torch.compiler.disable
def select_tokens(
    labels: Tensor,
    vocab_size: int,
    *,
    shift: bool = True,
    ignore_index: int = -100,
    cu_seqlens: Tensor | None = None,
    bucket: int = DEFAULT_BUCKET,
) -> ScoredTokens:
    """Find the scored tokens ahead of time. Given them as `labels`, a call never waits for the device.

    The result is on the host: move it with `.to(device)`. Labels that are on the host too cost no wait here either.

    Args:
        labels: [..., T]. This, `shift`, `ignore_index` and `cu_seqlens` are those of `token_logprobs`.
        vocab_size: the number of rows of the head.
        bucket: filler tokens pad the number of tokens to a multiple of it, so that batches share their shapes.
    """
    check_labels(labels, cu_seqlens, shift, ignore_index)
    check_positive_int("vocab_size", vocab_size)
    check_positive_int("bucket", bucket)
    return find_tokens(labels, cu_seqlens, vocab_size, shift, ignore_index, bucket, torch.device("cpu"))


def find_tokens(
    labels: Tensor,
    cu_seqlens: Tensor | None,
    vocab_size: int,
    shift: bool,
    ignore_index: int,
    bucket: int,
    device: torch.device,
) -> ScoredTokens:
    """`select_tokens` for checked arguments, with its result on `device`."""
    flat, offsets = _fetch(labels, cu_seqlens)
    is_scored = flat != ignore_index
    if shift:
        is_scored[offsets[offsets < len(flat)]] = False
    positions = is_scored.nonzero()[0]
    targets = flat.take(positions)
    for extreme in (targets.min(), targets.max()) if targets.size else ():
        if not 0 <= extreme < vocab_size:
            raise ValueError(
                f"labels must be ignore_index ({ignore_index}) or lie in the vocabulary, "
                f"0 to {vocab_size - 1}, but one is {extreme}"
            )
    bounds = positions.searchsorted(offsets)
    counts = bounds[1:] - bounds[:-1]
    per_token = [positions - 1 if shift else positions, targets, positions, np.arange(len(counts)).repeat(counts)]
    if bucket > 1 and len(flat):
        # A batch with no token still fills one bucket, so that it has the shapes of its neighbours.
        filler = -len(targets) % bucket if len(targets) else bucket
        fills = (0, -1, len(flat), len(counts))
        per_token = [np.append(part, np.full(filler, fill)) for part, fill in zip(per_token, fills, strict=True)]
    parts = (*per_token, bounds, counts)
    joined = to_device(torch.from_numpy(np.concatenate(parts, dtype=np.int64)), device)
    indices = joined.split_with_sizes([len(part) for part in parts])
    return ScoredTokens._make((*indices, tuple(labels.shape), vocab_size, bucket > 1))


def gather_rows(hidden: Tensor, sources: Tensor) -> Tensor:
    """[..., H] to the rows [N, H] at these flat positions."""
    if hidden.is_contiguous():
        return hidden.view(-1, hidden.shape[-1]).index_select(0, sources)
    # Flattening would copy the unscored positions too.
    strides = [math.prod(hidden.shape[axis + 1 : -1]) for axis in range(hidden.ndim - 1)]
    return hidden[tuple(sources // step % size for step, size in zip(strides, hidden.shape, strict=False))]


def _fetch(labels: Tensor, cu_seqlens: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """The flat labels and the sequences' offsets in them, on the host, in one transfer."""
    if cu_seqlens is None:
        host = unwrap_tensor("labels", labels).cpu().numpy()
        return host.ravel(), np.arange(math.prod(host.shape[:-1]) + 1) * host.shape[-1]
    both = torch.cat([labels.reshape(-1).to(cu_seqlens.device), cu_seqlens]).cpu().numpy()
    flat, offsets = both[: labels.numel()], both[labels.numel() :]
    if offsets[0] != 0 or offsets[-1] != len(flat) or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(
            f"cu_seqlens must start at 0, never fall, and end at the packed length {len(flat)}, not {offsets.tolist()}"
        )
    return flat, offsets
