"""The leanest way to run a microbatch, for a sequence that does not fit with every layer checkpointed.

The layers' inputs wait on the host, and each layer's token-wise modules run in checkpointed slices of tokens. The
device then holds one layer's attention, and one slice of its MLP.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ...hf import compat, last_route
from ...hf.patches import has_patched_forward
from ...hf.structure import decoder_layers
from ...hf.wrappers import Forward, patch_attribute

SLICE_TOKEN_COUNT = 4096
# Paths within a layer: the MLP, the norms, which save float32 copies, and the projections, whose adapters save casts.
_TOKEN_WISE_PATH = re.compile(r"mlp|feed_forward|ffn|block_sparse_moe|\w*norm\w*|\w+\.\w+_proj")


@contextmanager
def offload_activations(models: Sequence[PreTrainedModel], *, slices: bool) -> Iterator[None]:
    """Enter this around a forward and its backward pass. The reference is sliced too, so that it rounds alike."""
    with ExitStack() as stack:
        for model in models:
            for layer in decoder_layers(model).values():
                if function := vars(layer).get(compat.CHECKPOINT_FUNCTION):
                    stack.enter_context(
                        patch_attribute(layer, compat.CHECKPOINT_FUNCTION, partial(_save_on_host, function))
                    )
                for module in _find_token_wise_modules(layer) if slices else ():
                    stack.enter_context(
                        patch_attribute(module, "forward", partial(_run_in_slices, model, module, module.forward))
                    )
        yield


def _find_token_wise_modules(layer: nn.Module) -> list[nn.Module]:
    found = {path: module for path, module in layer.named_modules() if _TOKEN_WISE_PATH.fullmatch(path)}
    return [module for path, module in found.items() if path.rpartition(".")[0] not in found]


def _save_on_host(run_checkpointed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Pinned memory would be faster, but its allocator rounds each size up to a power of two.
    with torch.autograd.graph.save_on_cpu():
        return run_checkpointed(*args, **kwargs)


def _run_in_slices(model: PreTrainedModel, module: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` on slices of its one input [rows, T, H]. Only a model that is packed is known to allow that."""
    route, has_one_input = last_route(model), len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
    if not (route and route.packed and has_one_input and args[0].ndim == 3 and args[0].shape[1] > SLICE_TOKEN_COUNT):
        return forward(*args, **kwargs)
    if has_patched_forward(module):  # It may mix tokens.
        return forward(*args, **kwargs)
    run = partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
    outputs = [run(part) for part in args[0].split(SLICE_TOKEN_COUNT, dim=1)]
    if isinstance(outputs[0], Tensor):
        return torch.cat(outputs, dim=1)
    return tuple(None if parts[0] is None else torch.cat(parts, dim=-2) for parts in zip(*outputs, strict=True))
