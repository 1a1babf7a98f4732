"""Which code is known to treat each token by itself outside attention, and to keep no state between calls."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

_PEFT_METHODS = (
    "adalora boft c3a delora fourierft gralora hra ia3 ln_tuning loha lokr lora lycoris_utils miss oft randlora road "
    "shira trainable_tokens tuners_utils vblora vera waveft _buffer_dict"
)
_ALLOWLIST = {
    *("torch", "transformers", "trl", "accelerate", "deepspeed", "bitsandbytes", "liger_kernel", "rpo_kernels"),
    *("peft.utils", "peft.peft_model", *(f"peft.tuners.{name}" for name in _PEFT_METHODS.split())),
    # Architectures in transformers call these.
    *("flash_attn", "kernels", "einops", "fla", "causal_conv1d", "mamba_ssm"),
    *("functools", "contextlib", "copy", "warnings", "typing_extensions"),  # Their decorators only pass a call on.
}
# The parts of those packages that would give another result on a packed row.
_EXCEPTIONS = {
    name: reason
    for reason, names in {
        "takes statistics over the batch": (
            "torch.ao",
            "torch.nn.modules.batchnorm",
            "torch.nn.modules.instancenorm",
            "transformers.debug_utils",
            "peft.tuners.lora.variants.VeloraLinearVariant",
        ),
        "depends on a token's row, or on its position in that row": (
            "transformers.integrations.neftune",
            "peft.tuners.lora.model",
            "peft.tuners.lora.variants.ALoraLinearVariant",
        ),
        "hides what the scripted module does": ("torch.jit",),
        "splits each row between ranks, for context or sequence parallelism": (
            "torch.distributed.tensor.experimental",
            "accelerate.big_modeling._attach_context_parallel_hooks",
            "deepspeed.sequence",
            "deepspeed.runtime.sequence_parallel",
        ),
    }.items()
    for name in names
}

_trusted_names: set[str] = set()


def trust(*parts: type | Callable[..., Any] | str) -> None:
    """Trust code that is not on the allowlist, so that models which contain it may be packed and compiled.

    Each part is a module's class, a hook, a replaced forward, or the name of a Python module or package. You promise
    that outside attention it treats each token by itself, whatever the token's row and its position there.
    """
    if wrong := [part for part in parts if not (isinstance(part, str) or callable(part))]:
        raise TypeError(f"trust takes classes, functions and the names of packages, not {wrong[0]!r}")
    for part in parts:
        if isinstance(part, str):
            _trusted_names.add(part)
        elif isinstance(part, type | nn.Module):
            _trusted_names.add(get_qualified_name(part if isinstance(part, type) else type(part)))
        else:
            _trusted_names.update(map(get_qualified_name, iterate_functions(part)))


def get_trusted_names() -> frozenset[str]:
    return frozenset(_trusted_names)


def get_qualified_name(code: type | FunctionType) -> str:
    """Return where `code` is defined. A function's `__module__` may have been copied from the one that it replaces."""
    if isinstance(code, type):
        return f"{code.__module__}.{code.__qualname__}"
    # Nothing else tells two lambdas apart.
    line = f" on line {code.__code__.co_firstlineno}" if code.__code__.co_name == "<lambda>" else ""
    return f"{code.__globals__.get('__name__')}.{code.__code__.co_qualname}{line}"


@functools.cache
def is_known(name: str) -> bool:
    return not _ALLOWLIST.isdisjoint(_list_prefixes(name)) and _EXCEPTIONS.keys().isdisjoint(_list_prefixes(name))


def get_unsupported_reason(name: str) -> str | None:
    """Return why a model that runs this code is not packed, or None if it is allowlisted or trusted."""
    if is_known(name) or not _trusted_names.isdisjoint(_list_prefixes(name)):
        return None
    reasons = (_EXCEPTIONS[prefix] for prefix in _list_prefixes(name) if prefix in _EXCEPTIONS)
    return next(reasons, "is not known to treat each token by itself (if it does, see rpo_kernels.hf.trust)")


def _list_prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def iterate_functions(value: object, seen: set[int] | None = None) -> Iterator[FunctionType]:
    """Yield the Python functions that a callable is made of, through any decorators, partials and bound methods."""
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, type):
        return
    seen.add(id(value))
    inner: list[object] = []
    if isinstance(value, FunctionType):
        yield value
        inner = [part for part in _iterate_closure(value) if _is_function(part)]
    elif isinstance(value, functools.partial):
        inner = [value.func, *filter(_is_function, (*value.args, *value.keywords.values()))]
    elif inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
        inner = [value.__func__]
    elif isinstance(value, nn.Module):
        inner = [getattr(type(value), "forward", None)]
    elif callable(value) and not inspect.isroutine(value):
        inner = [inspect.getattr_static(type(value), "__call__"), getattr(value, "__dict__", {}).get("__wrapped__")]
    for part in inner:
        yield from iterate_functions(part, seen)


def _iterate_closure(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue


def _is_function(value: object) -> bool:
    is_wrapper = callable(value) and "__wrapped__" in getattr(value, "__dict__", ())
    return is_wrapper or inspect.isfunction(value) or inspect.ismethod(value) or isinstance(value, functools.partial)


class CallGraph(NamedTuple):
    names: frozenset[str]  # all that some code looks up
    references: list[tuple[Any, str]]  # each owner and name from which it takes a function, and where a patch would act


@functools.lru_cache(maxsize=1024)
def build_call_graph(kind: Any, entry: Any) -> CallGraph:
    """Follow the function `entry` through the methods of `kind`, the functions of its own file and `nn.functional`."""
    names = {"forward", "_old_forward", "_call_impl"}
    references: dict[tuple[Any, str], None] = {}
    seen: set[int] = set()
    functions = list(iterate_functions(entry, seen))
    for function in functions:
        file = sys.modules.get(function.__globals__.get("__name__", ""))
        for name in function.__code__.co_names:
            names.add(name)
            if inspect.isfunction(method := getattr(kind, name, None)) and not hasattr(nn.Module, name):
                references[kind, name] = None
                functions += iterate_functions(method, seen)
            if callable(helper := getattr(file, "__dict__", {}).get(name)) and not isinstance(helper, type):
                references[file, name] = None
                functions += (
                    part for part in iterate_functions(helper, seen) if part.__globals__ is function.__globals__
                )
    references |= {(nn.functional, name): None for name in names if inspect.isroutine(vars(nn.functional).get(name))}
    return CallGraph(frozenset(names), list(references))
