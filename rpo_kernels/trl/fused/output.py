"""What a model returns when a trainer calls it for log-probabilities: the fields of TRL's `FusedCausalLMOutput`."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...head.statistics import STATS
from ...hf import ModelLogprobs
from ...hf.wrappers import add_autograd_dependency


class FusedOutput(NamedTuple):
    """Has `version.OUTPUT_FIELDS` as attributes.

    FSDP2 rounds every tensor that it finds in a model's output to the compute dtype, so the values travel in `exact`,
    which no wrapper looks into. DDP, FSDP and ZeRO register their backward hooks on the tensors in `differentiable`.
    """

    differentiable: list[Any]
    exact: SimpleNamespace

    @property
    def loss(self) -> Tensor:
        """Compute the mean negative log-likelihood, and the weighted router loss. Few trainers read it."""
        count = self.label_mask.sum() if self.exact.num_items is None else torch.as_tensor(self.exact.num_items)
        loss = -self.log_probs.sum() / count.clamp(min=1)
        return loss if self.exact.aux_loss is None else loss + self.exact.aux_loss_coef * self.aux_loss

    def __getattr__(self, name: str) -> Any:
        """Link a field to `differentiable`, where a wrapper may have added backward work, as static-graph DDP does."""
        value = getattr(self.exact, name)
        return (
            add_autograd_dependency(value, self.differentiable[0]) if getattr(value, "requires_grad", False) else value
        )


@torch.compiler.disable  # Dynamo cannot build a named tuple that has `__getattr__`
def build_fused_output(
    tokens: ModelLogprobs, labels: Tensor, *, shift: bool, num_items: Tensor | int | None, aux_loss_coef: float
) -> FusedOutput:
    """Align the fields with the predicting position, as TRL does. With `shift` they are one shorter than `labels`."""
    fields = {name: getattr(tokens, name) for name in STATS}
    fields |= {"log_probs": tokens.logprobs, "score_log_probs": tokens.score_logprobs, "label_mask": labels != -100}
    fields = {name: None if values is None else values[:, int(shift) :] for name, values in fields.items()}
    exact = SimpleNamespace(**fields, aux_loss=tokens.aux_loss, aux_loss_coef=aux_loss_coef, num_items=num_items)
    return FusedOutput([exact.log_probs.clone(), tokens.aux_loss], exact)  # FSDP2 warns of a view
