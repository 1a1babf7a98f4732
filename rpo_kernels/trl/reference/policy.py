"""The reference: the model or the columns that the user passed, or else the policy as the trainer received it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, is_peft_model
from torch import Tensor, nn

from ...hf.compat import ADAPTER_SWITCH
from ...hf.model_state import get_model_state
from ...hf.snapshot import ModelSnapshot
from ...hf.wrappers import is_sharded_weight, unwrap_model
from ...torch_compat import get_parameters
from ..compat import ignore_checkpoint_warning, uses_sharding_engine
from .adapters import equals_base_model, find_equal_original, is_adapter_weight
from .fingerprints import compute_fingerprint, hash_parameter_sample
from .overrides import ModuleIndex, Override, apply_overrides
from .weights import (
    broadcast_parameters,
    copy_model,
    find_patched_modules,
    gather_full_tensor,
    get_named_weights,
    shard_like,
)

Kind = Literal["none", "model", "adapters_off", "start_weights", "columns"]
"""How the reference is stored. Checkpoints record these names.

- "none": the loss uses no reference.
- "model": a second model.
- "adapters_off": the policy with its adapters disabled, and the initial values of any other trained weights.
- "start_weights": the policy, with the initial values of its trained weights.
- "columns": only as log-probabilities in the data sets.
"""


@dataclass(frozen=True)
class ReferenceOptions:
    is_needed: bool = True
    needs_model: bool = True  # False if every data set has reference columns or gets them precomputed
    is_synced: bool = False
    policy_has_noise: bool = False  # dropout or NEFTune, which a reference pass must not get
    is_tensor_parallel: bool = False
    checkpointing_options: Mapping[str, Any] | None = None


class ReferencePolicy:
    def __init__(
        self,
        get_policy: Callable[[], Any],
        ref_model: nn.Module | None,
        accelerator: Accelerator,
        options: ReferenceOptions,
    ) -> None:
        """`get_policy` returns the trainer's current `model`, which FSDP may replace with a wrapper."""
        self.get_policy, self.accelerator, self.options = get_policy, accelerator, options
        self.has_engine = uses_sharding_engine(accelerator)
        self.kind: Kind = "none"
        self.model: nn.Module | None = None  # without an engine's wrappers
        self.is_model_given = False
        self.start_weights: dict[str, Tensor] = {}
        self.precomputed: dict[str, Tensor] = {}  # [rows, columns] log-probabilities, by a hash of the tokens
        self.is_policy_untrained = True
        self.fingerprint: str | None = None  # of the reference's initial weights
        self._slots: list[tuple[nn.Module, str, str]] = []  # each start weight's module, attribute and name
        self._index: ModuleIndex | None = None
        self._checked_snapshot: ModelSnapshot | None = None
        self._overrides: list[Override] = []
        self._initial_sample: str | None = None
        if ref_model is not None:
            self.use_given_model(ref_model)
        elif options.is_needed:
            self._capture_policy()
            self.fingerprint = self.compute_fingerprint(self.kind, self.start_weights)

    @property
    def shares_policy(self) -> bool:
        """Whether a reference pass runs the policy's own modules."""
        return self.kind in ("adapters_off", "start_weights")

    def use_given_model(self, model: nn.Module) -> None:
        self.kind, self.model, self.is_model_given, self.start_weights = "model", model, True, {}
        self.fingerprint = self.compute_fingerprint("model", {})

    def release_model(self) -> None:
        """Free the copy of the policy, once every data set has its precomputed columns."""
        self.kind, self.model = "columns", None

    def _capture_policy(self) -> None:
        policy, is_synced = self.get_policy(), self.options.is_synced
        has_adapters = is_peft_model(policy) or (getattr(policy, "_hf_peft_config_loaded", False) and not is_synced)
        self._synchronize_ranks(has_adapters)
        if has_adapters and broadcast_object_list([equals_base_model(policy)])[0]:
            self.kind = "adapters_off"
        elif not has_adapters and not self.options.needs_model:
            self.kind, self._initial_sample = "columns", self._sample_policy()
        elif has_adapters or (find_patched_modules(policy) and not is_synced and not self.has_engine):
            self.capture_start_weights()
        else:
            self.kind, self.model = "model", copy_model(policy)

    def _synchronize_ranks(self, has_adapters: bool) -> None:
        """Broadcast the first rank's weights, as training will. New embeddings or adapters may differ by rank."""
        if self.accelerator.num_processes == 1 or self.options.is_tensor_parallel:
            return
        if has_adapters or getattr(self.accelerator.state, "fsdp_plugin", None) is None:  # FSDP shards a copy alike.
            weights = [weight for weight in self.get_policy().parameters() if not is_sharded_weight(weight)]
            includes_frozen = not has_adapters or not self.has_engine
            broadcast_parameters(
                (weight for weight in weights if includes_frozen or weight.requires_grad), self.accelerator.device
            )

    def capture_start_weights(self) -> None:
        """Take the current values of the policy's trainable weights as the reference."""
        policy = self.get_policy()
        weights, values = dict(policy.named_parameters(remove_duplicate=False)), {}
        for name, weight in policy.named_parameters():
            if weight.requires_grad:
                original = None if self.has_engine else find_equal_original(weights, name)
                values[name] = gather_full_tensor(weight).clone() if original is None else gather_full_tensor(original)
        self.set_start_weights(values, "start_weights")

    def set_start_weights(self, values: dict[str, Tensor], kind: Kind) -> None:
        policy = self.get_policy()
        self.kind, self.start_weights, self._index = kind, values, None
        names = {id(policy.get_parameter(name)): name for name in values}
        # A tied weight has several slots.
        self._slots = [
            (module, attribute, names[id(weight)])
            for module in policy.modules()
            for attribute, weight in module.named_parameters(recurse=False, remove_duplicate=False)
            if id(weight) in names
        ]

    def refresh(self) -> None:
        """Rebuild the overrides if the policy has changed. Call it before an update changes newly unfrozen weights."""
        if not self.shares_policy or (self._index is not None and self._index.is_current()):
            return
        self._capture_unfrozen_weights()
        self._index = ModuleIndex(self.get_policy(), tracks_parameters=not self.has_engine)
        modules = self._index.modules
        self._overrides = list(self._build_weight_overrides())
        is_disabled = self.kind == "adapters_off"
        self._overrides += [
            (vars(each), ADAPTER_SWITCH, is_disabled) for each in modules if hasattr(each, ADAPTER_SWITCH)
        ]
        if self.options.policy_has_noise:
            self._overrides += [(vars(module), "training", False) for module in modules]

    def invalidate(self) -> None:
        """Rebuild the overrides at their next use, which comes after accelerate has wrapped or sharded the policy."""
        self._index = None

    def _capture_unfrozen_weights(self) -> None:
        if self.has_engine:  # Its wrappers change the names.
            return
        policy = self.get_policy()
        unfrozen = {
            name: gather_full_tensor(weight).clone()
            for name, weight in policy.named_parameters()
            if weight.requires_grad
            and name not in self.start_weights
            and not (self.kind == "adapters_off" and is_adapter_weight(policy, name))
        }
        if unfrozen:
            self.set_start_weights(self.start_weights | unfrozen, self.kind)

    def _build_weight_overrides(self) -> Iterator[Override]:
        """Convert the start weights to the device, dtype and layout in which the policy's own reach its layers."""
        mixed_dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.accelerator.mixed_precision)
        for module, attribute, name in self._slots:
            weight, value = getattr(module, attribute), self.start_weights[name]
            if self.has_engine:
                value, dtype = value.to(self.accelerator.device), mixed_dtype or weight.dtype
            else:
                value, dtype = shard_like(weight, value.to(weight.device)), weight.dtype
            self.start_weights[name] = value
            # Tensor parallelism takes a DTensor from the parameters, to call the layer with its local part.
            yield get_parameters(module) if is_sharded_weight(value) else vars(module), attribute, value.to(dtype)

    @contextmanager
    def activate(self) -> Iterator[nn.Module]:
        """Yield the policy, switched to the reference and without gradients. This is not for the kind "model"."""
        # While the model's state is pinned, which is for one update, only the first pass checks it.
        snapshot = get_model_state(unwrap_model(self.get_policy())).pinned
        if snapshot is None or snapshot is not self._checked_snapshot or self._index is None:
            self.refresh()
        self._checked_snapshot = snapshot
        overrides = self._overrides
        if self.kind == "columns":
            self._check_policy_is_initial()
            modules = self.get_policy().modules() if self.options.policy_has_noise else ()
            overrides = [(vars(module), "training", False) for module in modules]
        with torch.no_grad(), ignore_checkpoint_warning(self.options.checkpointing_options), apply_overrides(overrides):
            yield self.get_policy()

    def _check_policy_is_initial(self) -> None:
        """Compare a sample of the weights too, because another trainer may have trained the same model."""
        if not self.is_policy_untrained or self._sample_policy() != self._initial_sample:
            raise ValueError(
                "The data set has no reference columns. The reference was stored only as such columns, so it is gone "
                "now that training has begun. Add the columns with `score` before training, pass the data set as "
                "`eval_dataset`, or pass a `ref_model`."
            )

    def _sample_policy(self) -> str | None:
        return None if self.has_engine else hash_parameter_sample(self.get_policy().parameters())

    def select_weights(self, weights: Mapping[str, Tensor], kind: Kind, start: Mapping[str, Tensor]) -> list[Tensor]:
        """From the policy's named weights, list those that a reference of this kind reads."""
        policy = self.get_policy()
        return [
            start.get(name, weight)
            for name, weight in weights.items()
            if not (kind == "adapters_off" and is_adapter_weight(policy, name))
        ]

    def compute_fingerprint(self, kind: Kind, start_weights: Mapping[str, Tensor]) -> str:
        """Compute the fingerprint that the reference has now with this kind and these start weights."""
        if kind == "model" and self.model is not None:
            return compute_fingerprint(get_named_weights(self.model).values())
        return compute_fingerprint(self.select_weights(get_named_weights(self.get_policy()), kind, start_weights))


class ReferenceView(nn.Module):
    """A callable reference that runs the policy's own modules. It has no parameters or submodules itself."""

    def __init__(self, reference: ReferencePolicy) -> None:
        super().__init__()
        self.reference = reference

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.reference.activate() as policy:
            return policy(*args, **kwargs)
