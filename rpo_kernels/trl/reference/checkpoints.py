"""Saves the reference with each checkpoint and restores it, so that a resumed run has the one that it began with.

A checkpoint has `reference.json` at its top level, so that a copy without subdirectories can still be verified. The
directory `reference` holds `weights.safetensors` and `columns.safetensors`, where there are any. Earlier formats have a
record without a fingerprint inside that directory, or no record.
"""

import json
import logging
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate.utils import broadcast_object_list, gather_object, is_peft_model
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.trainer import TRAINER_STATE_NAME
from trl import DPOConfig, GRPOConfig, KTOConfig, RLOOConfig
from trl.trainer.utils import create_model_from_path

from .adapters import TRL_REFERENCE, load_adapter_weights
from .fingerprints import compute_fingerprint, hash_tensors
from .policy import Kind, ReferencePolicy
from .weights import gather_full_tensor, get_named_weights, load_weights

DIRECTORY, RECORD, WEIGHTS, COLUMNS = "reference", "reference.json", "weights.safetensors", "columns.safetensors"

Fallback = Literal["name_or_path", "policy", "none"]
"""What the reference of a checkpoint without a record was.

- "name_or_path": TRL's, which is a saved adapter, the disabled adapter, or the model at the policy's path.
- "policy": the same, but a whole model was copied from the policy as the trainer received it.
- "none": unknown, because the checkpoint has lost its record.
"""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    kind: Kind
    given: bool  # The user passed a `ref_model` or reference columns.
    fingerprint: str | None = None
    is_modified: bool = False  # Training has changed the reference model, as `sync_ref_model` does.
    column_summary: list[float] | None = None  # of the training set's own reference columns
    model_digest: str | None = None  # in the earlier format: `hash_tensors` of the model that precomputed the columns


class ReferenceCheckpointer:
    def __init__(
        self,
        reference: ReferencePolicy,
        args: DPOConfig | KTOConfig | GRPOConfig | RLOOConfig,
        column_summary: list[float] | None,
    ) -> None:
        """Create it after the engine has wrapped the reference.

        Args:
            column_summary: the row count and the sum of the training set's own reference columns. It is empty for a
                stream, and None without such columns.
        """
        self._reference, self._args, self._column_summary = reference, args, column_summary
        self._is_given = reference.is_model_given or column_summary is not None
        self._is_modified = False
        # An engine may have cast the weights since their fingerprint was taken.
        self._baseline = self._fingerprint_model() if reference.has_engine else reference.fingerprint
        self._latest_file: tuple[Path, object] | None = None  # with the version of the weights in it

    def _fingerprint_model(self) -> str | None:
        return None if self._reference.model is None else self._reference.compute_fingerprint("model", {})

    def save(self, checkpoint: Path) -> None:
        """Write the reference's files. This is a collective."""
        reference, directory = self._reference, checkpoint / DIRECTORY
        current = self._fingerprint_model()
        is_modified = self._is_modified or (current is not None and current != self._baseline)
        weights = reference.start_weights
        if reference.model is not None and (is_modified or not reference.is_model_given):
            weights = get_named_weights(reference.model)
        if self._args.save_only_model and not is_modified and not is_peft_model(reference.get_policy()):
            weights = {}
        if self._args.should_save:
            checkpoint.mkdir(parents=True, exist_ok=True)
            record = Record(reference.kind, self._is_given, reference.fingerprint, is_modified, self._column_summary)
            (checkpoint / RECORD).write_text(json.dumps(asdict(record)))
            (directory / COLUMNS).unlink(missing_ok=True)
            if reference.kind != "none":
                directory.mkdir(exist_ok=True)
            if reference.precomputed:
                save_file({key: rows.contiguous() for key, rows in reference.precomputed.items()}, directory / COLUMNS)
        self._save_weights(directory / WEIGHTS, weights, (current, sorted(weights)))

    def _save_weights(self, file: Path, weights: Mapping[str, Tensor], version: object) -> None:
        """Write each version of the weights once. Later checkpoints get a hard link to it."""
        latest, self._latest_file = self._latest_file, (file, version)
        if self._args.should_save and latest != self._latest_file:
            file.unlink(missing_ok=True)
            if weights and latest is not None and latest[1] == version:
                with suppress(OSError):  # The file is deleted, or the file system has no hard links.
                    os.link(latest[0], file)
        is_missing = self._args.should_save and not file.exists()
        if weights and any(gather_object([is_missing])):
            gathered = ((name, gather_full_tensor(weight)) for name, weight in weights.items())
            host_weights = {name: value.cpu().contiguous() for name, value in gathered if is_missing}
            if is_missing:
                save_file(host_weights, file)

    def begin_run(self) -> None:
        """Stop linking to the latest file, which another run may have overwritten."""
        self._latest_file = None

    def restore(self, checkpoint: Path, fallback: Fallback) -> None:
        """Restore or verify the reference, or raise. Call it before the checkpoint's policy is loaded."""
        reference, directory = self._reference, checkpoint / DIRECTORY
        if reference.kind == "none":
            return
        file = next((each for each in (checkpoint / RECORD, directory / RECORD) if each.exists()), None)
        if file is None:
            self._restore_without_record(checkpoint, fallback)
            return
        record = Record(**json.loads(file.read_text()))
        weights = load_file(directory / WEIGHTS) if (directory / WEIGHTS).exists() else {}
        columns = load_file(directory / COLUMNS) if (directory / COLUMNS).exists() else {}
        is_modified = record.is_modified or (record.fingerprint is None and reference.options.is_synced)
        if is_modified:
            if not weights or reference.model is None:
                raise _build_error(checkpoint, "training changed the reference model", _MODIFIED_REMEDY)
            self._load_weights(checkpoint, weights, "model", None)
        elif self._verify_given(checkpoint, record):
            return
        else:
            columns = self._restore_policy(checkpoint, record, weights, columns)
        self._is_modified, reference.precomputed, reference.is_policy_untrained = is_modified, columns, False
        current = self._baseline = self._fingerprint_model()
        if record.fingerprint is None and (weights or record.kind == "adapters_off") and reference.kind != "columns":
            reference.fingerprint = current or reference.compute_fingerprint(reference.kind, reference.start_weights)
        else:
            reference.fingerprint = record.fingerprint or reference.fingerprint
        if weights and reference.kind == record.kind:
            self._latest_file = directory / WEIGHTS, (current, sorted(weights))

    def _verify_given(self, checkpoint: Path, record: Record) -> bool:
        """Check what the user passed against the record. Return True if that leaves nothing to restore."""
        reference, summary, saved_summary = self._reference, self._column_summary, record.column_summary
        if reference.is_model_given:
            if saved_summary is not None:
                raise _build_error(
                    checkpoint, "the run used reference columns", "Pass them again, without `ref_model`."
                )
            if record.fingerprint not in (None, reference.fingerprint):
                remedy = "Pass the same `ref_model`, in the same dtype." if record.given else "Leave out `ref_model`."
                raise _build_error(checkpoint, "`ref_model` differs from the run's reference", remedy)
            return True
        if saved_summary is None and summary is not None and record.fingerprint is not None:
            raise _build_error(checkpoint, "the run had no reference columns", "Remove them from `train_dataset`.")
        is_equal_model = saved_summary is None and record.fingerprint == reference.fingerprint
        if record.given and not self._is_given and not is_equal_model:
            raise _build_error(checkpoint, "the run had a ref_model or reference columns", "Pass them again.")
        # A round trip through JSON rounds the values.
        is_comparable = summary and saved_summary and summary[0] == saved_summary[0]
        if is_comparable and summary and saved_summary and not math.isclose(summary[1], saved_summary[1], rel_tol=1e-6):
            raise _build_error(checkpoint, "the reference columns have changed", "Pass the run's own `train_dataset`.")
        return False

    def _restore_policy(
        self, checkpoint: Path, record: Record, weights: dict[str, Tensor], columns: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Restore a reference that derives from the initial policy. Return the precomputed columns that are valid."""
        reference = self._reference
        if record.kind == "adapters_off" and is_peft_model(reference.get_policy()):
            self._load_weights(checkpoint, weights, "adapters_off", record.fingerprint)
        elif weights and reference.kind != "columns":
            self._load_weights(checkpoint, weights, "start_weights", record.fingerprint)
        elif reference.kind == "columns" and not reference.precomputed.keys() - columns.keys():
            pass  # The saved columns cover every data set.
        elif self._is_initial_policy(checkpoint, record, weights):
            return reference.precomputed | columns
        elif (source := self._load_source()) and record.fingerprint == compute_fingerprint(source.values()):
            self._load_weights(checkpoint, source, "start_weights", None)
        else:
            raise _build_error(checkpoint, *_NOT_INITIAL)
        return columns

    def _restore_without_record(self, checkpoint: Path, fallback: Fallback) -> None:
        reference, policy = self._reference, self._reference.get_policy()
        if reference.options.is_synced:
            logger.warning("%s does not hold its synced reference, so sync_ref_model starts over.", checkpoint)
        if self._is_given:
            return
        if is_peft_model(policy) and not (checkpoint / TRL_REFERENCE).is_dir():
            if reference.kind == "adapters_off":
                return
            if fallback == "none":
                raise _build_error(checkpoint, f"its directory `{DIRECTORY}` is missing", "Copy the whole checkpoint.")
            reference.set_start_weights({}, "adapters_off")
        elif _is_loaded_from_run(policy.name_or_path, checkpoint):
            raise _build_error(checkpoint, *_NOT_INITIAL)
        elif is_peft_model(policy) and not reference.has_engine:
            # The checkpoint's own adapter weights are loaded next.
            load_adapter_weights(policy, checkpoint / TRL_REFERENCE, policy.active_adapters[0])
            reference.capture_start_weights()
        elif fallback == "name_or_path" and (source := self._load_source()):
            self._load_weights(checkpoint, source, "start_weights", None)
        else:
            return
        reference.precomputed, reference.is_policy_untrained = {}, False
        reference.fingerprint = self._baseline = reference.compute_fingerprint(reference.kind, reference.start_weights)

    def _load_source(self) -> dict[str, Tensor]:
        """Load the weights at the policy's `name_or_path`, or return {} if they cannot serve as the reference."""
        reference, policy = self._reference, self._reference.get_policy()
        if reference.has_engine or reference.kind == "columns" or is_peft_model(policy) or not policy.name_or_path:
            return {}
        options: dict[str, Any] = {"dtype": policy.dtype, "trust_remote_code": self._args.trust_remote_code}
        init_options: Any = self._args.model_init_kwargs or {}
        options |= init_options | {"device_map": None}
        try:
            model = create_model_from_path(policy.name_or_path, **options)
        except (OSError, ValueError) as error:
            raise ValueError(f"Cannot load the reference from {policy.name_or_path}. {_NOT_INITIAL[1]}") from error
        return {name: weight.detach() for name, weight in get_named_weights(model).items()}

    def _load_weights(self, checkpoint: Path, weights: dict[str, Tensor], kind: Kind, fingerprint: str | None) -> None:
        """Load saved weights into the reference model, or else as start weights of this `kind`."""
        reference = self._reference
        model = reference.get_policy() if reference.model is None else reference.model
        targets = get_named_weights(model)
        for name, value in weights.items():
            if name not in targets or getattr(targets[name], "ds_shape", targets[name].shape) != value.shape:
                remedy = "Pass a `model` with the run's architecture and adapter names."
                raise _build_error(checkpoint, f"`model` has no weight {name} of shape {list(value.shape)}", remedy)
        if reference.model is not None:
            load_weights(reference.model, weights)
            return
        buffer_names = {name for name, _ in model.named_buffers()}
        start_weights = {name: value for name, value in weights.items() if name not in buffer_names}
        # The frozen weights are not saved, so they are verified. An engine that has run may have cast them.
        is_verifiable = fingerprint not in (None, reference.fingerprint)
        if is_verifiable and fingerprint != reference.compute_fingerprint(kind, start_weights):
            remedy = "Pass the run's base model, in the same dtype, under the adapter."
            raise _build_error(checkpoint, "the frozen weights of `model` differ from the run's", remedy)
        reference.set_start_weights(start_weights, kind)

    def _is_initial_policy(self, checkpoint: Path, record: Record, weights: dict[str, Tensor]) -> bool:
        policy = self._reference.get_policy()
        if record.fingerprint is not None:
            return record.fingerprint == self._reference.fingerprint
        actual = get_named_weights(policy)
        if weights:
            # A list, because every rank must gather every weight.
            matches = [
                name in actual and torch.equal(gather_full_tensor(actual[name]).cpu(), value)
                for name, value in weights.items()
            ]
            return broadcast_object_list([all(matches)])[0]
        if record.model_digest:
            return broadcast_object_list([record.model_digest == hash_tensors(actual.values())])[0]
        return not _is_loaded_from_run(policy.name_or_path, checkpoint)


_NOT_INITIAL = (
    "`model` differs from the initial policy",
    "Pass the initial policy as `model` or, where the trainer takes one, as `ref_model`.",
)
_MODIFIED_REMEDY = f"Resume with the run's settings, from a checkpoint that has {DIRECTORY}/{WEIGHTS}."


def _build_error(checkpoint: Path, cause: str, remedy: str) -> ValueError:
    return ValueError(f"Cannot restore the reference from {checkpoint}: {cause}. {remedy}")


def _is_loaded_from_run(name_or_path: str, checkpoint: Path) -> bool:
    """Check whether a model was loaded from a sibling of `checkpoint`, or from a copy of it."""
    state_file = Path(name_or_path, TRAINER_STATE_NAME).resolve()
    if not name_or_path or not state_file.exists():
        return False
    is_sibling = state_file.parents[1] == checkpoint.resolve().parent
    return is_sibling or state_file.read_bytes() == (checkpoint / TRAINER_STATE_NAME).read_bytes()
