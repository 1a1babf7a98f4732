"""Undoes what the loss has recorded on the trainer, so that a retried update equals an unbroken one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from transformers import Trainer

# What TRL's losses assign: a token count, and the state of GRPO's adaptive entropy bonus.
_LOSS_ATTRIBUTES = ("_total_train_tokens", "entropy_coef", "_last_world_entropy", "_entropy_window_stats")


class LossRollback:
    """Covers the metrics that the loss appends. Those of a generation stay, since it is not repeated."""

    def __init__(self, trainer: Trainer, restore_subclass_metrics: Callable[[], None]) -> None:
        self._attributes, self._restore_subclass_metrics = vars(trainer), restore_subclass_metrics
        self._values = {name: self._attributes[name] for name in _LOSS_ATTRIBUTES if name in self._attributes}
        self._metrics: dict[str, list[float]] = self._attributes.get("_metrics", {}).get("train", {})
        self._lengths: dict[str, int] = {}

    @contextmanager
    def record_loss(self) -> Iterator[None]:
        lengths = {name: len(values) for name, values in self._metrics.items()}
        try:
            yield
        finally:
            for name, values in self._metrics.items():
                if len(values) != lengths.get(name, 0):
                    self._lengths.setdefault(name, lengths.get(name, 0))

    def restore(self) -> None:
        self._attributes.update(self._values)
        self._restore_subclass_metrics()
        for name, length in self._lengths.items():
            del self._metrics[name][length:]
            if not self._metrics[name]:
                del self._metrics[name]
        self._lengths = {}
