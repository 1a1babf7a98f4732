"""The reference of any trainer: how it is created, run, cached, saved and restored."""

from .checkpoints import ReferenceCheckpointer
from .policy import ReferencePolicy, ReferenceView

__all__ = ["ReferenceCheckpointer", "ReferencePolicy", "ReferenceView"]
