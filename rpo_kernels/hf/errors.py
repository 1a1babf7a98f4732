"""The errors for a model or a batch that a route does not support."""

import torch


class UnsupportedModelError(ValueError):
    """No route gives this model's own log-probabilities."""


class NotPackableError(ValueError):
    """A packed row would not give the padded batch's result. The message says why."""


class NotTokenwiseError(NotPackableError):
    """The running module needs whole sequences. `cause` is a predicate whose subject is that module."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"one of its modules {cause}")
        self.cause = cause


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. On a CPU, torch has no exception class for that."""
    is_from_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return is_from_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)
