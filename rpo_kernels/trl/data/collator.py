"""Extend TRL's collators to exclude the context spans of each response from `completion_mask`."""

from typing import Any

from torch import Tensor
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference


class PairCollator(DataCollatorForPreference):
    def torch_call(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super().torch_call(examples)
        rows = [(side, example) for side in ("chosen", "rejected") for example in examples]
        for mask, (side, example) in zip(batch["completion_mask"], rows, strict=True):
            mask_context(mask, example.get(f"{side}_context"), self.get_response_start(example, side))
        return batch

    def get_response_start(self, example: dict[str, Any], side: str) -> int:
        """Return the index of a response's first token in its row, which is negative if truncation removed it."""
        start = len(example["prompt_ids"])
        if self.max_length is not None and self.truncation_mode == "keep_end":
            return min(start, self.max_length - len(example[f"{side}_ids"]))
        return start


class UnpairedCollator(DataCollatorForUnpairedPreference):
    def torch_call(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super().torch_call(examples)
        for prefix in ("", "KL_"):
            for mask, example in zip(batch.get(f"{prefix}completion_mask", ()), examples, strict=False):
                mask_context(mask, example.get(f"{prefix}completion_context"), len(example["prompt_ids"]))
        return batch


def mask_context(mask: Tensor, spans: list[list[int]] | None, offset: int) -> None:
    for start, end in spans or ():
        mask[max(offset + start, 0) : max(offset + end, 0)] = 0
