"""Token log-probabilities of a transformers model, without its logits."""

from .allowlist import trust
from .errors import UnsupportedModelError
from .logprobs import ModelLogprobs, forward_logprobs, model_logprobs
from .model_state import Route, compile_model, last_route

__all__ = [
    "ModelLogprobs",
    "Route",
    "UnsupportedModelError",
    "compile_model",
    "forward_logprobs",
    "last_route",
    "model_logprobs",
    "trust",
]
