"""What is known about a model between calls. It is kept beside the model, so its copies carry none of it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import PreTrainedModel

from ..checks import check_type
from .allowlist import iterate_functions
from .compiling import Compiler
from .errors import is_out_of_memory
from .head.calibration import learn_head
from .head.module import find_head, plain_linears
from .head.routes import HeadPlan, HeadRoute
from .packing_check import PackingVerdict, check_packing
from .snapshot import ModelSnapshot
from .structure import Structure, fingerprint, inspect_model, logit_settings
from .wrappers import Forward, is_sharded, unwrap_model

logger = logging.getLogger("rpo_kernels.hf")


class Route(NamedTuple):
    """How a call was computed."""

    head: HeadRoute
    packed: bool
    reason: str | None  # why it was not packed
    positions: int  # that ran through the model
    padded_positions: int  # that the batch has as it was given


class ModelState:
    """Caches each finding with a description of what it depends on, and recomputes it if that changes.

    The model is checked for changes in every call, or once for as long as a trainer has pinned its state.
    """

    structure: Structure

    def __init__(self) -> None:
        self.version = 0  # incremented whenever the model's code changes
        self.pinned: ModelSnapshot | None = None
        self.route: Route | None = None
        self.verifies_head = False
        self.compiler: Compiler | None = None
        self._fingerprint: object = None
        self._inspected: object = None
        self._head: tuple[object, HeadPlan] | None = None
        self._packing: tuple[object, PackingVerdict] | None = None
        self._logged: set[str] = set()

    def pin(self, model: PreTrainedModel) -> ModelSnapshot:
        """Check `model` now and not again until `unpin`. Until then, only its mode may change."""
        self.pinned = snapshot = self._check(model)
        snapshot.trained  # noqa: B018 (read now, because PEFT freezes a disabled adapter)
        return snapshot

    def unpin(self) -> None:
        self.pinned = None

    def get_snapshot(self, model: PreTrainedModel) -> ModelSnapshot:
        return self.pinned or ModelSnapshot(model)

    def _check(self, model: PreTrainedModel) -> ModelSnapshot:
        snapshot = ModelSnapshot(model)
        if (current := fingerprint(model, snapshot.modules)) != self._fingerprint:
            self._fingerprint, self.version = current, self.version + 1
        return snapshot

    def refresh(self, model: PreTrainedModel, forward: Forward) -> None:
        """Bring `structure` up to date for a call of `forward`."""
        if self.pinned is None:
            self._check(model)
        if (key := (self.version, [function.__code__ for function in iterate_functions(forward)])) != self._inspected:
            self.structure, self._inspected = inspect_model(model, forward, find_head(model)), key
        # It stays on when the user's code has gone, since the transform may have been learned from that code.
        self.verifies_head |= not self.structure.is_head_stock

    def head(self, model: PreTrainedModel, forward: Forward, inputs: dict[str, Any], device: torch.device) -> HeadPlan:
        head = find_head(model)
        is_trusted = self.structure.is_head_trusted
        setup = (self.structure.head, is_trusted, id(head), len(plain_linears(head)), logit_settings(model), device)
        if self._head is None or self._head[0] != setup:
            self._head = setup, _retry_once(learn_head, model, forward, inputs, device, is_trusted)
        return self._head[1]

    def forget_head(self) -> None:
        self._head = None

    def packing(self, model: PreTrainedModel, forward: Forward, device: torch.device) -> PackingVerdict:
        structure, setup = self.structure, (self.structure.backbone, device)
        # The ranks of a sharded model check together, whatever this one's hooks are.
        is_new = self._packing is None or self._packing[0] != setup
        if is_new and (structure.obstacle is None or is_sharded(model)):
            self._packing = setup, _retry_once(check_packing, model, forward, structure, device)
        if self._packing is None or structure.obstacle:
            return PackingVerdict(obstacle=structure.obstacle)
        return self._packing[1]

    def active_compiler(self) -> Compiler | None:
        return self.compiler if self.compiler and self.compiler.is_active else None

    def warn_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            logger.warning(message)


_STATES: WeakKeyDictionary[nn.Module, ModelState] = WeakKeyDictionary()


@torch.compiler.disable  # It would guard on the place of each model in the table, and fail once one is freed.
def get_model_state(model: PreTrainedModel) -> ModelState:
    return _STATES.get(model) or _STATES.setdefault(model, ModelState())


def last_route(model: nn.Module) -> Route | None:
    """How the latest call on this model was computed. None before the first."""
    return get_model_state(unwrap_model(model)).route


def compile_model(
    model: nn.Module,
    *,
    reference: nn.Module | None = None,
    cuda_graphs: bool = False,
    backend: str | Callable[..., Any] = "inductor",
) -> Compiler:
    """From now on, `model_logprobs` runs this model's packed rows through compiled decoder layers.

    Nothing on the model changes, so `generate`, saving and copying work as before. A model that cannot be compiled or
    captured, or whose result then differs from the eager one, takes the next slower path, and the reason is logged.

    Args:
        model: the policy, with its adapters as they will be trained.
        reference: a separate reference model. It then runs the policy's own code, and so rounds alike.
        cuda_graphs: also replay the decoder from CUDA graphs.
        backend: that of `torch.compile`.
    """
    check_type("cuda_graphs", cuda_graphs, bool)
    policy, bare_reference = unwrap_model(model), None if reference is None else unwrap_model(reference)
    compiler = Compiler(policy, bare_reference, cuda_graphs, backend)
    for each in filter(None, (policy, bare_reference)):
        get_model_state(each).compiler = compiler
    return compiler


def _retry_once[T](check: Callable[..., T], *arguments: object) -> T:
    """Running out of memory is no verdict on the model. If it happens again it is raised, and nothing is kept."""
    try:
        return check(*arguments)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return check(*arguments)
