"""A head whose vocabulary is split over ranks that hold the same tokens."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ..checks import check_type


@dataclass(frozen=True)
class VocabShard:
    group: dist.ProcessGroup
    start: int  # this rank's first entry
    vocab_size: int  # of all ranks together

    @staticmethod
    def of(weight: Tensor, group: dist.ProcessGroup) -> VocabShard | None:
        """None for a group of one."""
        check_type("vocab_group", group, dist.ProcessGroup)
        if group.size() == 1:
            return None
        sizes = torch.cat(_gather(torch.tensor([len(weight)], device=weight.device), group)).tolist()
        return VocabShard(group, sum(sizes[: group.rank()]), sum(sizes))

    def sum_(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather_other_ranks(self, sums: Tensor) -> Tensor:
        """[fields, N] to [fields, ranks - 1, N]: each other rank counts as one more tile."""
        parts = _gather(sums, self.group)
        del parts[self.group.rank()]
        return torch.stack(parts, dim=1)


def _gather(tensor: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor, group=group)
    return parts
