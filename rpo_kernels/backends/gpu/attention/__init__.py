"""Attention over a prefix tree in Triton. Every shape depends on the token count alone, so a CUDA graph can hold it."""

from .launch import MAX_HEAD_SIZE, TreeAttention

__all__ = ["MAX_HEAD_SIZE", "TreeAttention"]
