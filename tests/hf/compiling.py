"""Test doubles for `compile_model`: a backend that counts, and a recorder that takes the place of CUDA graphs."""

import peft
import torch
from torch._dynamo.backends.registry import lookup_backend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.small_models import small_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Counting:
    """A backend that notes each graph, and which of them each call runs."""

    def __init__(self, backend="eager"):
        self.backend, self.graphs, self.calls = lookup_backend(backend), 0, []
        torch.compiler.reset()

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled, index = self.backend(graph, inputs), self.graphs
        return lambda *args: self.calls.append(index) or compiled(*args)


def llama(**settings):
    return small_model("llama", num_hidden_layers=2, **settings)


def with_lora(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj", "up_proj"], **settings))


class Tape(TorchDispatchMode):
    """Records operators and replays them on the same tensors. Like a capture, it refuses any read by the host."""

    def __init__(self, defers_accumulation=True):
        super().__init__()
        self.steps, self.created, self.defers_accumulation = [], set(), defers_accumulation

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.startswith(("_local_scalar_dense", "nonzero", "equal")):
            raise RuntimeError("called a synchronizing operation")
        # A capture runs no kernel, so it must not change its arguments. Only `add_` writes to a gradient.
        is_deferred = self.defers_accumulation and function is torch.ops.aten.add_.Tensor
        result = args[0] if is_deferred and id(args[0]) not in self.created else function(*args, **kwargs or {})
        self.created.update(id(each) for each in tree_leaves(result) if not is_deferred)
        if not function.is_view:
            self.steps.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for function, args, kwargs, result in self.steps:
                for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.data.copy_(new)


class TapeRecorder:
    supports = staticmethod(lambda device: True)
    pool_bytes = 0

    def __init__(self, device):
        pass

    def run_warmup(self, function, *, is_first):
        result = function()
        if is_first:
            with Tape(defers_accumulation=False):
                function()
        return result

    def capture(self, function):
        with Tape() as tape:
            result = function()
        return tape.replay, result

    def release_cache(self):
        pass
