"""Runs many token sequences as one row, in which those that start alike share their common prefix."""

from .attention import packed_attention
from .blocks import attend_in_blocks
from .segments import BucketedSegments, Segments, compute_bucket_size
from .tree import PrefixTree, Spans, prefix_tree, ranges

__all__ = [
    "BucketedSegments",
    "PrefixTree",
    "Segments",
    "Spans",
    "attend_in_blocks",
    "compute_bucket_size",
    "packed_attention",
    "prefix_tree",
    "ranges",
]
