"""Partitions an update's pieces into microbatches of nearly equal token counts, in O(n log n)."""

import heapq
import math
from collections.abc import Sequence


def partition_evenly(sizes: Sequence[int], group_count: int, limit: float = math.inf) -> list[list[int]]:
    """Return the indices of `sizes` in `group_count` groups, or in more where one would exceed `limit`.

    Each size, from the largest down, joins the group with the smallest sum. A size above `limit` gets its own group.
    """
    groups: list[list[int]] = [[] for _ in range(group_count)]
    heap = [(0, group_index) for group_index in range(group_count)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        total, group_index = heap[0]
        if total and total + sizes[index] > limit:
            heapq.heappush(heap, (sizes[index], len(groups)))
            groups.append([index])
        else:
            heapq.heapreplace(heap, (total + sizes[index], group_index))
            groups[group_index].append(index)
    return [sorted(group) for group in groups]


def partition_within(sizes: Sequence[int], limit: int) -> list[list[int]]:
    """Return the indices of the positive `sizes` in few groups, of which only those of one index exceed `limit`."""
    min_count = -(-sum(min(size, limit) for size in sizes) // limit)
    groups = partition_evenly(sizes, min_count, limit)
    # Groups that were opened late are nearly empty, so the second call balances them.
    return groups if len(groups) == min_count else partition_evenly(sizes, len(groups), limit)
