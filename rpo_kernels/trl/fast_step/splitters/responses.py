"""The splitter for GRPO and RLOO. TRL shuffles responses into batches, and this groups them by prompt again."""

from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor
from trl.trainer.utils import pad

from ....torch_compat import to_device
from ..partition import partition_within
from .recorded import ROW_INDEX, RecordedRows
from .rows import Batch, Piece

Divisor = Literal["rows", "tokens", "generated_tokens"]

# What each of GRPO's loss types divides a batch's sum over rows by, apart from constants. RLOO's is "rows".
DIVISORS: dict[str, Divisor] = {
    "grpo": "rows",
    "sapo": "rows",
    "luspo": "rows",
    "dr_grpo": "rows",
    "bnpo": "tokens",
    "dapo": "generated_tokens",
    "cispo": "generated_tokens",
    "vespo": "generated_tokens",
}

_GENERATED_TOKENS = "num_items_in_batch"
_PROMPT = ("prompt_ids", "prompt_mask")
_PADDING = {"sampling_mask": -1} | dict.fromkeys(
    (
        *(*_PROMPT, "completion_ids", "completion_mask", "tool_mask", "advantages", "importance_sampling_ratio"),
        *("old_logps", "old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
    ),
    0,
)


class Responses(RecordedRows):
    """A microbatch's loss divides by its own size, so each row's gradient is rescaled to its batch's divisor."""

    fields = ("log_probs", "entropy")

    def __init__(self, divisor: Divisor) -> None:
        super().__init__()
        self.divisors: dict[str, Divisor] = {"log_probs": divisor, "entropy": "tokens"}  # the bonus is a token mean
        self._table: Batch = {}  # all the update's rows
        self._batch_divisors: dict[str, Tensor] = {}  # for each field and row

    def get_fallback_reason(self, batches: Sequence[Batch]) -> str | None:
        if unknown := {name for batch in batches for name in batch} - {*_PADDING, _GENERATED_TOKENS}:
            return f"a batch has {', '.join(sorted(unknown))}"
        if any(batch.keys() != batches[0].keys() for batch in batches):
            return "the batches of an update have different keys"
        return None

    def get_width(self, batch: Batch) -> int:
        return batch["prompt_ids"].shape[1] + batch["completion_ids"].shape[1]

    def get_scored_ids(self, batch: Batch) -> Tensor:
        return batch["completion_ids"]

    def split_update(self, batches: Sequence[Batch], token_limit: int, max_token_count: int) -> list[Piece]:
        """Split by prompt. A long prompt runs once in each of its pieces, so those may exceed `token_limit`."""
        self.batches, self.results = batches, {}
        self._table = table = {name: _concatenate(name, batches) for name in batches[0] if name in _PADDING}
        self._batch_divisors = {
            name: torch.cat([_compute_divisor(batch, divisor).expand(len(batch["prompt_ids"])) for batch in batches])
            for name, divisor in self.divisors.items()
        }
        indices_by_prompt = defaultdict(list)
        prompts = table["prompt_ids"].masked_fill(table["prompt_mask"] == 0, -1).cpu().numpy()
        for row_index, prompt in enumerate(prompts):
            indices_by_prompt[prompt.tobytes()].append(row_index)
        lengths = table["completion_mask"].sum(dim=1).clamp(min=1).tolist()
        pieces = []
        for indices in indices_by_prompt.values():
            shared, sizes = int((prompts[indices[0]] >= 0).sum()), [lengths[index] for index in indices]
            limit = max(min(max(token_limit, 4 * shared), max_token_count) - shared, 1)
            for group in partition_within(sizes, limit):
                rows = {ROW_INDEX: torch.tensor([indices[index] for index in group], device="cpu")}
                pieces.append(Piece(rows, shared + sum(sizes[index] for index in group)))
        return pieces

    def join(self, pieces: Sequence[Piece]) -> Batch:
        indices = to_device(torch.cat([piece.rows[ROW_INDEX] for piece in pieces]), self._table["prompt_ids"].device)
        batch = {name: values[indices] for name, values in self._table.items()} | {ROW_INDEX: indices}
        return {name: value for name, value in self.batches[0].items() if name == _GENERATED_TOKENS} | batch

    def record(self, batch: Batch, indices: Tensor, outputs: Any) -> SimpleNamespace:
        fields = vars(super().record(batch, indices, outputs))
        for name, values in fields.items():
            scale = (_compute_divisor(batch, self.divisors[name]) / self._batch_divisors[name][indices]).to(values)
            fields[name] = values.detach() + scale[:, None] * (values - values.detach())
        return SimpleNamespace(**fields)


def _concatenate(name: str, batches: Sequence[Batch]) -> Tensor:
    if batches[0][name].ndim == 1:
        return torch.cat([batch[name] for batch in batches])
    padded = pad(
        [batch[name].movedim(1, 0) for batch in batches], _PADDING[name], "left" if name in _PROMPT else "right"
    )
    return torch.cat([part.movedim(0, 1)[: len(batch[name])] for part, batch in zip(padded, batches, strict=True)])


def _compute_divisor(batch: Batch, divisor: Divisor) -> Tensor:
    mask = batch["completion_mask"]
    if divisor == "rows":
        return mask.new_full((), len(mask))
    count = (mask * batch.get("tool_mask", 1)).sum() if divisor == "tokens" else batch[_GENERATED_TOKENS]
    return count.clamp(min=1)
