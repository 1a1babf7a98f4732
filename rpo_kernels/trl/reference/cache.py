"""Caches the reference's log-probabilities of each pair, so that later epochs skip the reference pass."""

from collections.abc import Callable

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from ...torch_compat import get_hooks, to_device
from ..pairs.batches import Batch
from ..scoring import hash_pairs
from .fingerprints import compute_row_checksums, iterate_plain_tensors
from .policy import ReferencePolicy


class ChangeDetector:
    """Compares the reference with its state at the first check, without synchronizing with the device.

    It compares checksums, because a write through `.data` leaves a tensor's version counter unchanged.
    """

    def __init__(self, reference: ReferencePolicy) -> None:
        self._reference = reference
        self._baseline: tuple[object, Tensor] | None = None
        self._is_equal = torch.tensor(True, device="cpu")
        self._copy_done: torch.Event | None = None
        self.has_changed = False  # Once set, it stays set.

    def start_check(self, model: nn.Module) -> None:
        """Queue the comparison for the reference model, or for the policy if the reference shares its modules."""
        reference = self._reference
        weights = dict(model.named_parameters()) | dict(model.named_buffers())
        tensors = iterate_plain_tensors(reference.select_weights(weights, reference.kind, reference.start_weights))
        checksums = torch.cat([compute_row_checksums(each).to(reference.accelerator.device) for each in tensors])
        structure = [len(checksums), *map(_describe_module, model.modules())]
        if self._baseline is None:
            self._baseline, self._stayed_equal = (structure, checksums), checksums.new_ones((), dtype=torch.bool)
        if structure != self._baseline[0]:
            self.has_changed = True
            return
        self._stayed_equal &= (checksums == self._baseline[1]).all()
        self._is_equal = self._stayed_equal.to("cpu", non_blocking=checksums.is_cuda)
        self._copy_done = torch.cuda.current_stream(checksums.device).record_event() if checksums.is_cuda else None

    def is_verified(self, *, wait: bool = False) -> bool:
        """Return whether every check so far has passed. Without `wait`, an unfinished check counts as False."""
        if self._copy_done is not None:
            if wait:
                self._copy_done.synchronize()
            elif not self._copy_done.query():
                return False
        self.has_changed |= not self._is_equal
        return not self.has_changed


def _describe_module(module: nn.Module) -> object:
    """Describe what changes a module's output besides its weights: its code, its hooks and an adapter's scale."""
    hook_ids = [list(hooks) for hooks in get_hooks(module)]
    return id(module), id(vars(module).get("forward")), hook_ids, repr(vars(module).get("scaling"))


class ReferenceLogprobCache:
    """The cache of one `train` call. After any change to the reference, it is no longer used."""

    def __init__(self, reference: ReferencePolicy, capacity: int, epoch: int) -> None:
        self._device, self._capacity, self._epoch = reference.accelerator.device, capacity, epoch
        self._detector = ChangeDetector(reference)
        self._is_checked = False  # in this update
        self._entries: dict[str, list[float]] = {}
        self._pending: list[tuple[list[str], Tensor]] = []  # on the device until the epoch ends

    def begin_update(self, epoch: int) -> None:
        """Exchange the new entries if an epoch has ended, since a pair may move to another rank. A collective."""
        self._is_checked = False
        if epoch == self._epoch:
            return
        pending = self._pending if self._detector.is_verified(wait=True) else []
        entries = [entry for keys, logps in pending for entry in zip(keys, logps.view(2, -1).T.tolist(), strict=True)]
        self._entries.update(gather_object(entries))
        self._pending, self._epoch = [], epoch

    def check_reference(self, model: nn.Module) -> None:
        """Start this update's check, after its callbacks and before the policy's forward pass is queued."""
        if not self._is_checked and not self._detector.has_changed:
            self._detector.start_check(model)
        self._is_checked = True

    def get(self, batch: Batch, compute: Callable[[Batch], Tensor]) -> Tensor:
        """Return the [2B] log-probabilities of a batch that is on the host."""
        if self._detector.has_changed:
            return compute(batch)
        keys = hash_pairs(batch)
        is_cached = all(key in self._entries for key in keys)
        if is_cached and self._detector.is_verified():
            logps = torch.tensor([self._entries[key] for key in keys], dtype=torch.float32)
            return to_device(logps.T.flatten(), self._device)
        logps = compute(batch)
        # A collator that draws random numbers would never repeat a pair.
        if not is_cached and len(self._entries) < self._capacity:
            self._pending.append((keys, logps))
        return logps
