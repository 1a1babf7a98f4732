"""Compares `model_logprobs` with one model type's own logits. `benchmarks.tools.model_sweep` does so for every type."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rpo_kernels.hf import UnsupportedModelError, last_route, model_logprobs
from tests.small_models import enable_checkpointing, enlarge_logits, own_logprobs, pair_batch, small_model

# Every pair has a row that is longer than the small models' windows.
LENGTHS = [(30, 18, 7), (3, 9, 40)]
LOGPROB_TOLERANCE = 1e-3  # absolute: at logits of 40, some models' own float32 result is off by 6e-4
GRADIENT_TOLERANCE = 1e-4  # relative, over all parameters
ROUTER_LOSS_TOLERANCE = 1e-5  # relative


class Outcome(NamedTuple):
    verdict: str  # matches, refused, not built, WRONG or CRASHED
    head: str = ""
    packed: bool = False
    note: str = ""


def check_type(model_type: str) -> Outcome:
    batch = pair_batch(LENGTHS)
    try:
        model = small_model(model_type)
        if model.get_output_embeddings() is not None:
            enlarge_logits(model, batch["input_ids"])
        with torch.no_grad():
            if not torch.equal(own_logprobs(model, **batch), own_logprobs(model, **batch)):
                model.eval()  # it draws random numbers while training, as some routers do
        expected = _values_and_gradient(model, lambda: own_logprobs(model, **batch))
        if not all(part.isfinite().all() for part in expected):
            return Outcome("not built", note="its own result is not finite")
    except Exception as error:
        return Outcome("not built", note=_summary(error))
    try:
        return _compare(model, batch, expected)
    except UnsupportedModelError as error:
        return Outcome("refused", note=str(error))
    except Exception as error:
        return Outcome("CRASHED", note=_summary(error))


def _compare(model: PreTrainedModel, batch: dict[str, Any], expected: tuple[Tensor, Tensor]) -> Outcome:
    for variant in ("padded", "default", "checkpointed"):
        if variant == "checkpointed":
            enable_checkpointing(model)
        sharing = variant != "padded"
        values, gradient = _values_and_gradient(
            model, lambda sharing=sharing: model_logprobs(model, **batch, share_prompts=sharing).logprobs
        )
        route = last_route(model)
        assert route is not None
        error = (values - expected[0]).abs().max()
        gradient_error = (gradient - expected[1]).norm() / expected[1].norm()
        if not (error <= LOGPROB_TOLERANCE and gradient_error <= GRADIENT_TOLERANCE):
            note = f"{variant}: log-probabilities off by {error:.1e}, gradient by {gradient_error:.1e}"
            return Outcome("WRONG", route.head, route.packed, note)
        outcome = Outcome("matches", route.head, route.packed, route.reason or "")
        if sharing and not (route.packed and model.supports_gradient_checkpointing):
            break
    if outcome.packed and (loss_error := _measure_router_loss_error(model, batch)) > ROUTER_LOSS_TOLERANCE:
        return Outcome("WRONG", outcome.head, True, f"router loss off by {loss_error:.1e}")
    return outcome


@torch.no_grad()
def _measure_router_loss_error(model: PreTrainedModel, batch: dict[str, Any]) -> float:
    """Return 0 for a model that computes no router loss of its own."""
    if not hasattr(model.config.get_text_config(), "output_router_logits"):
        return 0.0
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "output_router_logits": True}
    try:
        expected = model(**inputs, use_cache=False).aux_loss
    except Exception:
        return 0.0
    actual: Any = model_logprobs(model, **inputs, labels=batch["labels"]).aux_loss
    return float((actual / expected - 1).abs()) if isinstance(expected, Tensor) else 0.0


def _values_and_gradient(model: PreTrainedModel, compute: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    model.zero_grad()
    values = compute()
    upstream = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
    (values * upstream).sum().backward()
    gradients = [torch.zeros_like(part) if part.grad is None else part.grad for part in model.parameters()]
    return values.detach(), torch.cat([part.flatten() for part in gradients])


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
