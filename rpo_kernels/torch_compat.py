"""Every use of torch's private APIs, and what torch does differently from one device to the next.

Checked on torch 2.11 and 2.16. Each private name has a fallback for a version that lacks it, except the tables inside
`nn.Module`, which torch's own engines read too.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# Torch's guide to extending it documents this class, at this path. There is no other way to it.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

HAS_SCALED_MM = hasattr(torch, "_scaled_mm")
# Without these, packed attention takes SDPA, and compiled layers trace it.
HAS_VARLEN_FLASH = all(hasattr(torch.ops.aten, f"_flash_attention_{step}") for step in ("forward", "backward"))
HAS_AUTOGRAD_INSIDE_OPS = hasattr(torch._C, "_SetExcludeDispatchKeyGuard")
FA4_BACKWARD_TAKES_WINDOW = torch.__version__ >= "2.16"
# CUDA queues a copy of pageable memory up to this size. For a larger one it may wait for the stream.
_LARGEST_PAGEABLE_COPY = 64 * 2**10


def scaled_mm(left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, *, out: Tensor) -> None:
    """An fp8 matmul. The public one has no `out`. Without `HAS_SCALED_MM` the 8-bit path is not taken."""
    torch._scaled_mm(left, right, left_scale, right_scale, out_dtype=out.dtype, out=out)


def resolve_process_group(name: str) -> torch.distributed.ProcessGroup:
    """The group whose `group_name` this is."""
    resolve = getattr(torch.distributed.distributed_c10d, "_resolve_process_group", None)
    if resolve is None:
        raise RuntimeError(f"with torch {torch.__version__}, a call with vocab_group must stay outside torch.compile")
    return resolve(name)


def is_traced(tensor: Tensor) -> bool:
    """Whether `tensor` stands for one in a trace: under torch.compile, or a tool that uses its fake tensors.

    The fallback, if those classes get other names, is that only torch.compile and torch.export are noticed.
    """
    return torch.compiler.is_compiling() or type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def disable_partial_tracing[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For a function that has a traced route and an eager one, and picks by `is_traced`.

    Where torch.compile has given up on a caller, it would still try to compile each step of the eager route.
    """
    eager = torch.compiler.disable(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (function if torch.compiler.is_compiling() else eager)(*args, **kwargs)

    return call


def new_dynamic_size() -> Any:
    """In an op's fake implementation, a size that depends on values.

    Without `fullgraph=True` the public call breaks the graph, for fear of code that branches on such a size.
    Ours reaches only our own ops, so the public call is just the fallback.
    """
    context = torch.library.get_ctx()
    allocate = getattr(sys.modules[type(context).__module__], "allocate_size", None)
    shape_env = getattr(context, "_shape_env", None)
    return allocate(shape_env) if allocate and shape_env else context.new_dynamic_size()


def run_untraced[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` outside whatever traces or alters the caller: fake tensors, autocast, checkpointing's hooks.

    Torch keeps all of those for each thread, and has no public way to leave them, so it runs on a new one.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """`tensor.to(device)`, without waiting where that is safe. The caller may free `tensor` at once.

    MPS reads the source of a non-blocking copy later, without keeping it alive, so only CUDA gets one.
    """
    if not tensor.is_cpu or torch.device(device).type != "cuda":
        return tensor.to(device)
    if tensor.nbytes > _LARGEST_PAGEABLE_COPY:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def get_children(module: nn.Module) -> Any:
    """Several times faster than `module.children()`, but may hold None and repeats."""
    return module._modules.values()


def get_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table, which may be written to."""
    return module._buffers


def get_hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def global_hooks() -> tuple[dict[int, Any], ...]:
    """Those that run around every module."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return tuple(getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds)


def run_varlen_flash(
    operands: tuple[Any, ...], window: int | None, scale: float | None, dropout: float
) -> tuple[Tensor, Tensor]:
    """Return causal flash attention and its log-sum-exp. `torch.nn.attention.varlen` wraps this, without dropout.

    `operands` are the queries, keys and values, then the offsets and the longest lengths of queries and of keys.
    """
    results = torch.ops.aten._flash_attention_forward.default(
        *operands, dropout, True, False, scale=scale, **_get_window_arguments(window)
    )
    return results[0], results[1]


def run_varlen_flash_backward(
    grad_output: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    operands: tuple[Any, ...],
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients. There is no dropout, so the random state is not read."""
    random_state, unused = output.new_empty(2, dtype=torch.uint64), output.new_empty(0)
    return torch.ops.aten._flash_attention_backward.default(
        grad_output,
        *operands[:3],
        output,
        logsumexp,
        *operands[3:],
        0.0,
        True,
        random_state,
        unused,
        scale=scale,
        **_get_window_arguments(window),
    )


def _get_window_arguments(window: int | None) -> dict[str, int]:
    """Flash attention 4 takes even an unlimited window for one."""
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


@contextmanager
def autograd_inside_op() -> Iterator[None]:
    """A registered op runs below autograd. Within this, its own work is recorded again."""
    keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluded(keys.AutogradFunctionality, False), excluded(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


def get_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table, which may be written to."""
    return module._parameters


def has_saved_tensor_hooks() -> bool:
    """Whether activations are being offloaded or checkpointed around the caller. If torch cannot say, they may be."""
    innermost = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return innermost is None or innermost(False) is not None


def mark_dynamic(tensor: Tensor, axis: int) -> None:
    """Without this, torch finds the axis by itself, for one more compilation."""
    if mark := getattr(torch._dynamo, "maybe_mark_dynamic", None):
        mark(tensor, axis)


def is_compiler_disabled() -> bool:
    return bool(getattr(torch._dynamo.config, "disable", False)) or os.environ.get("TORCHDYNAMO_DISABLE") == "1"


def count_compilations() -> int:
    """Return how many graphs torch.compile has made in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@contextmanager
def configure_compiler() -> Iterator[None]:
    """Apply the settings for a function that serves many modules, as a policy's and as a reference's."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    settings_by_config: dict[Any, dict[str, object]] = {
        torch._dynamo.config: {
            "recompile_limit": 64,
            "optimize_ddp": False,  # DDP would cut the policy's graph into pieces, and not the reference's.
            "skip_nnmodule_hook_guards": False,  # A module with a hook must not run the code of one without.
        },
        autograd_config: {
            "force_non_lazy_backward_lowering": True,  # A backward pass must fail to compile while eager is an option.
            "backward_pass_autocast": "off",  # as in eager mode, where a float32 region keeps float32 gradients
        },
        inductor_config: {"emulate_precision_casts": True},
    }
    with ExitStack() as stack:
        for config, settings in settings_by_config.items():
            stack.enter_context(
                config.patch({name: value for name, value in settings.items() if hasattr(config, name)})
            )
        yield


@contextmanager
def use_expandable_segments() -> Iterator[None]:
    """Make the CUDA allocator grow its segments in place, where it can, and restore the user's settings afterwards."""
    configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    is_supported = sys.platform == "linux" and not torch.version.hip and torch.cuda.get_allocator_backend() == "native"
    settings = torch.cuda.memory._snapshot().get("allocator_settings", {}) if is_supported else {}
    if configure is None or settings.get("expandable_segments", True):
        yield
        return
    # Each call resets some of the options that it does not name.
    others = re.sub(r"(^|,)\s*expandable_segments:\w+", "", settings["PYTORCH_CUDA_ALLOC_CONF"])
    configure(f"{others},expandable_segments:True".lstrip(","))
    try:
        yield
    finally:
        configure(f"{others},expandable_segments:False".lstrip(","))


def zero_tensors(tensors: list[Tensor]) -> None:
    """Zero all of `tensors` in a few kernel launches."""
    if tensors:
        torch._foreach_zero_(tensors)


def has_gradient_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def call_ddp_with(model: nn.Module, forward: Any) -> Any:
    """DistributedDataParallel's own work before and after a call, with `forward()` in the place of its module."""
    vars(model)["_run_ddp_forward"] = lambda *_, **__: forward()
    try:
        return model()
    finally:
        del vars(model)["_run_ddp_forward"]
