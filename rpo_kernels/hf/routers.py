"""Records a mixture of experts' router logits, and computes the padded batch's load-balancing loss from them.

transformers records them with permanent hooks that read a context variable, which a compiled layer cannot hold. Its
loss also fails for a config that has router settings and no experts.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from ..packing.segments import gather_copies
from . import compat
from .errors import NotPackableError
from .patches import ForwardWrapper
from .wrappers import Forward

_active_records: ContextVar[tuple[list[list[Tensor]], bool] | None] = ContextVar("router_records", default=None)


def requests_router_loss(inputs: dict[str, Any], config: PreTrainedConfig) -> bool:
    requested = inputs.get("output_router_logits")
    return bool(getattr(config, "output_router_logits", False) if requested is None else requested)


@dataclass(frozen=True)
class RouterLoss:
    config: PreTrainedConfig
    attention_mask: Tensor | None  # [rows, T] of the padded batch
    token_index: Tensor | None = None  # [rows x T] into the packed row, so that a shared token counts once for each row

    def add_to_outputs(self, outputs: Any, router_logits: list[Tensor], position_count: int) -> None:
        """Set `router_logits` and `aux_loss` as the model would for the padded batch."""
        router_logits = [logits.flatten(0, -2) for logits in router_logits]
        if self.token_index is not None:
            if any(len(logits) != position_count for logits in router_logits):
                raise NotPackableError("its router logits do not have one row for each token")
            router_logits = [gather_copies(logits, self.token_index.to(logits.device)) for logits in router_logits]
        if router_logits:
            outputs["router_logits"] = tuple(router_logits)
            active_experts = self.config.num_experts_per_tok
            outputs["aux_loss"] = compat.compute_router_loss(tuple(router_logits), active_experts, self.attention_mask)


class RouterRecorder:
    def __init__(self, routers: Mapping[str, int], keeps_logits: bool) -> None:
        self._routers, self._keeps_logits = routers, keeps_logits
        self._records: list[list[Tensor]] | None = None

    def build_wrappers(self) -> dict[str, ForwardWrapper]:
        return {path: partial(self._wrap_router, index) for path, index in self._routers.items()}

    @contextmanager
    def record(self) -> Iterator[list[list[Tensor]]]:
        """Yield a list that receives each router's logits. A checkpoint refers to the recorder, so it keeps none."""
        self._records = []
        token = _active_records.set((self._records, self._keeps_logits))
        try:
            yield self._records
        finally:
            self._records = None
            _active_records.reset(token)

    def _wrap_router(self, output_index: int, forward: Forward) -> Forward:
        record: list[Tensor] = []
        if self._records is not None:
            self._records.append(record)
        return partial(_run_router, forward, output_index, record)


@contextmanager
def isolate_router_records(discards: bool = False) -> Iterator[None]:
    """Give compiled code empty lists to record to, since it guards on their lengths. Then keep or discard those."""
    records, keeps_logits = _active_records.get() or ([], False)
    earlier = [record.copy() for record in records]
    for record in records:
        record.clear()
    try:
        yield
    finally:
        for record, logits in zip(records, earlier, strict=False):
            record[:] = logits + record if keeps_logits and not discards else logits


def _run_router(forward: Forward, output_index: int, record: list[Tensor], /, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    logits = output[output_index] if isinstance(output, tuple) else output
    if logits is not None:
        record.append(logits)
    return output
