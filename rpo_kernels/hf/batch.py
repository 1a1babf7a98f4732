"""A call's tokens on the host. Fetching them is the call's one wait for the device."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..head.selection import ScoredTokens, find_tokens
from .head.candidates import Candidates
from .request import Request

TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
TOKEN_TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")


class HostBatch(NamedTuple):
    """Every array is flat, and every index counts along the flattened batch."""

    shape: tuple[int, int]  # [rows, T]
    tokens: dict[str, np.ndarray]  # those of `TOKEN_INPUTS` and `TOKEN_TYPE_INPUTS` that have that shape
    cu_seqlens: np.ndarray | None  # the sequences' offsets, if the call marks several sequences in one row
    scored: ScoredTokens

    @property
    def padded_width(self) -> int:
        """Return the width of the batch with one sequence in each row."""
        return self.shape[1] if self.cu_seqlens is None else int(np.diff(self.cu_seqlens).max())

    @property
    def sources(self) -> np.ndarray:
        return self.scored.sources.numpy()

    @property
    def targets(self) -> np.ndarray:
        return self.scored.targets.numpy()


def fetch_batch(request: Request, inputs: dict[str, Any], vocab_size: int) -> HostBatch:
    shape, token_names = request.labels.shape, (*TOKEN_INPUTS, *TOKEN_TYPE_INPUTS)
    candidates = {name: inputs.get(name) for name in (*token_names, "seq_idx")}
    if getattr(positions := inputs.get("position_ids"), "shape", None) == (4, *shape):
        candidates["text_position_ids"] = positions[0]  # type: ignore[index]
    tensors = {name: value for name, value in candidates.items() if getattr(value, "shape", None) == shape}
    offset_tensors = {"cu_seqlens": request.cu_seqlens, "cu_seq_lens_q": inputs.get("cu_seq_lens_q")}
    tensors |= {name: value for name, value in offset_tensors.items() if isinstance(value, Tensor)}
    host = _copy_to_host({"labels": request.labels} | tensors)  # type: ignore[arg-type]
    labels, offsets = host["labels"].view(shape), host.get("cu_seqlens")
    scored = find_tokens(labels, offsets, vocab_size, request.shift, request.ignore_index, 1, labels.device)
    arrays = {name: tensor.numpy() for name, tensor in host.items()}
    tokens = {name: arrays[name] for name in token_names if name in arrays}
    cu_seqlens = _find_sequence_offsets(arrays, (shape[0], shape[1])) if offsets is None else offsets.numpy()
    return HostBatch((shape[0], shape[1]), tokens, cu_seqlens, scored)


def _find_sequence_offsets(arrays: dict[str, np.ndarray], shape: tuple[int, int]) -> np.ndarray | None:
    """Find the sequences that a collator has packed into one row. Return None if each row holds one."""
    is_real = arrays.get("attention_mask", np.ones(shape)).reshape(shape) != 0
    is_start = np.zeros(shape, bool)
    positions = arrays.get("position_ids", arrays.get("text_position_ids"))
    if positions is not None:
        is_start |= positions.reshape(shape) == 0
        if "attention_mask" not in arrays and is_start[:, 1:].any():  # transformers then splits at every jump
            is_start[:, 1:] |= np.diff(positions.reshape(shape)) != 1
    if "seq_idx" in arrays:
        is_start[:, 1:] |= np.diff(arrays["seq_idx"].reshape(shape)) != 0
    if "cu_seq_lens_q" in arrays and is_real.all():
        is_start.flat[arrays["cu_seq_lens_q"][arrays["cu_seq_lens_q"] < is_start.size]] = True
    starts = np.flatnonzero(is_start & is_real & (is_real.cumsum(1) > 1))
    return np.union1d(starts, np.arange(shape[0] + 1) * shape[1]) if len(starts) else None


@torch.compiler.disable
def select_candidates(request: Request, scored: ScoredTokens) -> Candidates:
    """Return the scored tokens' candidates. Validating them synchronizes with the device."""
    candidates = Candidates(request.support_ids, request.score_ids)
    candidates = candidates.map(lambda ids: ids.flatten(0, 1)[scored.positions.to(ids.device)].long())
    for name, ids in candidates._asdict().items():
        if ids is not None and (ids >= scored.vocab_size).any():
            raise ValueError(
                f"{name} must be -1 or lie in the vocabulary, 0 to {scored.vocab_size - 1}, but one is {ids.max()}"
            )
    support = candidates.support_ids
    if support is not None and not (support == scored.targets.to(support.device)[:, None]).any(dim=1).all():
        raise ValueError("each scored label must be among its support_ids, which are aligned with the labels")
    return candidates


def _copy_to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors flat and as int64, in one transfer from each device."""
    host: dict[str, Tensor] = {}
    for device in {tensor.device for tensor in tensors.values()}:
        parts = {name: part.reshape(-1).long() for name, part in tensors.items() if part.device == device}
        joined = torch.cat(list(parts.values())).cpu()
        host.update(zip(parts, joined.split([len(part) for part in parts.values()]), strict=True))
    return host
