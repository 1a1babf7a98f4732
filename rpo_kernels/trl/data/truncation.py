"""Classify what `max_length` does to each pair, and summarize it."""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum

from .encoder import Ids
from .errors import DataError


class TruncationResult(IntEnum):
    UNCHANGED = 0
    TRUNCATED = 1
    IDENTICAL = 2  # truncated so that the two responses no longer differ
    PROMPT_TOO_LONG = 3


@dataclass(frozen=True)
class Truncation:
    max_length: int | None = None
    mode: str = "keep_start"

    def classify_pair(self, prompt_ids: Ids, chosen_ids: Ids, rejected_ids: Ids) -> TruncationResult:
        if self.max_length is None:
            return TruncationResult.UNCHANGED
        available = self.max_length - len(prompt_ids)
        if available <= 0 and self.mode == "keep_start":
            return TruncationResult.PROMPT_TOO_LONG
        if max(len(chosen_ids), len(rejected_ids)) <= available:
            return TruncationResult.UNCHANGED
        kept = slice(self.max_length) if self.mode == "keep_start" else slice(-self.max_length, None)
        chosen, rejected = prompt_ids + chosen_ids, prompt_ids + rejected_ids
        is_identical = chosen != rejected and chosen[kept] == rejected[kept]
        return TruncationResult.IDENTICAL if is_identical else TruncationResult.TRUNCATED

    def format_report(self, counts: Counter[int], description: str, keep_all: bool) -> str | None:
        """Return None if no pair is affected. `description` names the counted pairs, as in 'the 300 train pairs'."""
        too_long_count, identical_count = counts[TruncationResult.PROMPT_TOO_LONG], counts[TruncationResult.IDENTICAL]
        if too_long_count == counts.total() and not keep_all:
            raise DataError(
                f"max_length={self.max_length} leaves none of {description}: every prompt fills it. Increase it."
            )
        effects = []
        if too_long_count:
            verb = "leaves nothing to score in" if keep_all else "drops"
            effects.append(f"{verb} {too_long_count:,} whose prompt fills it")
        if truncated_count := counts[TruncationResult.TRUNCATED] + identical_count:
            effects.append(f"cuts {truncated_count:,}")
        if not effects:
            return None
        report = f"Of {description}, max_length={self.max_length} {' and '.join(effects)}."
        if identical_count:
            report += f" The cut makes the two responses equal in {identical_count:,} of them."
        return report
