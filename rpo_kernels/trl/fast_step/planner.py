"""Decides how many tokens fit in a microbatch, and which activations are kept, recomputed or offloaded.

A microbatch's load is its token count times its depth, which is the number of layers' worth of activations that it
holds at once. Its memory is taken to be proportional to its load.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

# A checkpointed layer keeps only its input, which is less than this share of its activations.
_INPUT_SHARE = 1 / 16
# The backward pass holds the layer that it is working on, and as much again in gradients.
_WORKING_DEPTH = 2
# Until a microbatch is measured: values for each token, layer and hidden unit. Qwen2.5 saves about 36 in float32.
_ESTIMATED_VALUE_COUNT = 48
_SHARE_AFTER_FAILURE = 0.6


class ActivationPlan(NamedTuple):
    checkpointed_layers: int
    offloads: bool = False  # Layer inputs wait on the host, and token-wise modules run in slices.


@dataclass
class MemoryPlanner:
    layer_count: int
    hidden_size: int
    value_bytes: int  # of one activation
    offloads_on_estimate: bool  # or only after an out-of-memory error, which the estimate may be too cautious for
    min_checkpointed: int = 0  # The user's checkpointing setting may fix these two.
    max_checkpointed: int = 0
    uses_graphs: bool = False
    available_bytes: float = 0
    _planned_load: float = 0  # of the last microbatch that was measured
    _measured_load: float = 0
    _measured_bytes: float = 0
    _failed_load: float = math.inf
    _offload_token_count: float = math.inf

    def get_token_limit(self, checkpointed_layers: int | None = None) -> int:
        """Return the most tokens that fit, by default with no more checkpointing than the user asked for."""
        depth = self._compute_depth(self.min_checkpointed if checkpointed_layers is None else checkpointed_layers)
        return max(int(self._get_max_load() / depth), 1)

    def plan_activations(self, token_count: int) -> ActivationPlan:
        """Return the fastest plan under which `token_count` tokens fit, or else the leanest."""
        for count in range(self.min_checkpointed, self.max_checkpointed + 1):
            if token_count * self._compute_depth(count) <= self._get_max_load():
                return ActivationPlan(count)
        offloads = self.offloads_on_estimate or token_count >= self._offload_token_count
        return ActivationPlan(self.max_checkpointed, offloads and self.can_offload)

    @property
    def can_offload(self) -> bool:
        return self.max_checkpointed == self.layer_count

    def fits_beside(self, pool_bytes: int, token_count: int, plan: ActivationPlan) -> bool:
        """Return whether a microbatch that is not replayed fits while the graphs' pools hold `pool_bytes`."""
        load = token_count * self._compute_depth(plan.checkpointed_layers)
        return load + pool_bytes / self._get_bytes_per_load() <= self._get_max_load()

    def needs_measurement(self, token_count: int, plan: ActivationPlan) -> bool:
        """Some memory is the same for any load and some grows faster, so a measurement holds only near its own load."""
        return token_count * self._compute_saved_depth(plan) > 1.25 * self._planned_load

    def record_measurement(self, token_count: int, plan: ActivationPlan, *, positions: int, saved_bytes: int) -> None:
        """Record a forward pass, which may have run fewer `positions` than planned, having lost its padding."""
        depth = self._compute_saved_depth(plan)
        self._planned_load, load = token_count * depth, min(token_count, positions) * depth
        if load > self._measured_load:
            self._measured_load, self._measured_bytes = load, max(saved_bytes, 1)

    def reset_measurement(self) -> None:
        self._planned_load = self._measured_load = 0

    def record_failure(self, token_count: int, plan: ActivationPlan) -> None:
        """Record an out-of-memory error, so that later plans stay well below it."""
        self._failed_load = min(self._failed_load, token_count * self._compute_depth(plan.checkpointed_layers))

    def offload_from(self, token_count: int) -> None:
        self._offload_token_count = min(self._offload_token_count, 0.8 * token_count)

    def _compute_depth(self, checkpointed_layers: int) -> float:
        depth = self.layer_count - checkpointed_layers * (1 - _INPUT_SHARE) + _WORKING_DEPTH
        if self.uses_graphs and not checkpointed_layers:
            # Beside the training pool there are the reference's pool and a capture's checkpointed verification.
            return depth + _WORKING_DEPTH + self.layer_count * _INPUT_SHARE + _WORKING_DEPTH
        return depth

    def _compute_saved_depth(self, plan: ActivationPlan) -> float:
        """With every layer checkpointed, nothing shows a layer's need, and the microbatch is not measured."""
        if plan.checkpointed_layers == self.layer_count:
            return 0
        return self.layer_count - plan.checkpointed_layers * (1 - _INPUT_SHARE)

    def _get_bytes_per_load(self) -> float:
        if self._measured_load:
            return self._measured_bytes / self._measured_load
        return self.value_bytes * _ESTIMATED_VALUE_COUNT * self.hidden_size

    def _get_max_load(self) -> float:
        return min(self.available_bytes / self._get_bytes_per_load(), _SHARE_AFTER_FAILURE * self._failed_load)
