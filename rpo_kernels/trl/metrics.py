"""`RPOTrainer`'s metrics. Each is a ratio of two sums, so it does not depend on how the pairs are batched."""

from collections.abc import Sequence

import torch
from accelerate import Accelerator
from torch import Tensor

from .pair_loss import Responses
from .pairs.batches import count_scored_tokens

Ratios = dict[str, tuple[Tensor, Tensor]]
"""For each metric, what one batch adds to its numerator and to its denominator."""

HEAD_STATS = ("entropy", "mean_logits", "is_top1")
_HEAD_METRICS = ("entropy", "logits/chosen", "logits/rejected", "mean_token_accuracy")
_PAIR_METRICS = (
    "rewards/chosen",
    "rewards/rejected",
    "rewards/accuracies",
    "rewards/margins",
    "logps/chosen",
    "logps/rejected",
)
_SIDES = ("chosen", "rejected")


def list_metric_names(*, has_aux_loss: bool, has_head_stats: bool) -> list[str]:
    losses = ["preference_loss", "sft_loss", *["aux_loss"] * has_aux_loss, "nll_loss"]
    return [*losses, *(_HEAD_METRICS if has_head_stats else ()), *_PAIR_METRICS]


def compute_response_ratios(responses: Responses, logps: Tensor, rewards: Tensor, stats: dict[str, Tensor]) -> Ratios:
    """Compute one batch's contributions.

    Args:
        logps, rewards: [2B]
        stats: any of the head's statistics, [2B, T - 1] each and 0 where no token is scored.
    """

    def sum_by_side(values: Tensor) -> Tensor:
        return values.reshape(2, -1).sum(dim=1)

    pair_count = logps.new_full((), len(logps) // 2)
    token_counts = sum_by_side(count_scored_tokens(responses.completion_mask))
    chosen, rejected = rewards.chunk(2)
    ratios = {
        "nll_loss": (-sum_by_side(responses.log_probs)[0], token_counts[0]),
        "rewards/accuracies": ((chosen > rejected).sum(), pair_count),
        "rewards/margins": ((chosen - rejected).sum(), pair_count),
    }
    for name, values in (("rewards", rewards), ("logps", logps)):
        ratios |= {
            f"{name}/{side}": (total, pair_count) for side, total in zip(_SIDES, sum_by_side(values), strict=True)
        }
    if stats.keys() >= set(HEAD_STATS):
        ratios["entropy"] = stats["entropy"].sum(), token_counts.sum()
        ratios["mean_token_accuracy"] = sum_by_side(stats["is_top1"])[0], token_counts[0]
        for side, total, count in zip(_SIDES, sum_by_side(stats["mean_logits"]), token_counts, strict=True):
            ratios[f"logits/{side}"] = total, count
    return ratios


class MetricsAccumulator:
    """Keeps the sums on the device until they are logged."""

    def __init__(self, accelerator: Accelerator, names: Sequence[str]) -> None:
        self.accelerator, self.names = accelerator, names
        dtype = torch.float32 if accelerator.device.type == "mps" else torch.float64
        self.sums = torch.zeros(len(names), 2, dtype=dtype, device=accelerator.device)

    def add(self, ratios: Ratios) -> None:
        self.sums += torch.stack([part for name in self.names for part in ratios[name]]).view(-1, 2).to(self.sums)

    def clear(self) -> None:
        self.sums.zero_()

    def flush(self) -> dict[str, float]:
        """Reduce the metrics over all ranks and clear them. Return {} if no batch was added. This is a collective."""
        sums = self.accelerator.gather(self.sums[None]).sum(dim=0).tolist()
        self.clear()
        if not any(count for _, count in sums):
            return {}
        return {name: total / count if count else 0.0 for name, (total, count) in zip(self.names, sums, strict=True)}
