"""The Triton backend. Importing it raises ImportError where Triton is missing or too old."""

from .backend import TritonBackend
from .configs import get_architecture

__all__ = ["TritonBackend", "get_architecture"]
