"""Finds the rows of a batch that share their images, and gives a packed row each of those images once.

A vision-language model writes its images' features over the image tokens in order. So it takes a packed row as it is,
with the images in the order of that row's tokens.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..packing import ranges
from .batch import HostBatch
from .errors import NotPackableError

# Each has one entry for each image, except `pixel_values` beside `image_grid_thw`, which has one for each patch.
IMAGE_INPUTS = (
    *("pixel_values", "pixel_attention_mask", "image_grid_thw"),
    *("image_position_ids", "image_sizes", "spatial_shapes"),
)


@dataclass(frozen=True)
class BatchImages:
    is_image_token: np.ndarray  # [rows, T]
    tensors: dict[str, Tensor]
    offsets: dict[str, np.ndarray]  # for each tensor, [rows + 1] where each row's entries start
    representatives: np.ndarray  # [rows] the first row with the same tokens and images, up to its last image token

    @staticmethod
    def from_batch(model: PreTrainedModel, batch: HostBatch, inputs: dict[str, Any]) -> BatchImages:
        tensors = {name: inputs[name] for name in IMAGE_INPUTS if name in inputs}
        if "pixel_values" not in tensors or not all(isinstance(value, Tensor) for value in tensors.values()):
            raise NotPackableError(f"the call's {', '.join(tensors)} are not all tensors, with pixel_values among them")
        if batch.cu_seqlens is not None:
            raise NotPackableError("the call has images, and several sequences in one row")
        is_image_token = batch.tokens["input_ids"].reshape(batch.shape) == getattr(model.config, "image_token_id", -1)
        mask = batch.tokens.get("attention_mask", np.ones(batch.shape)).reshape(batch.shape)
        if not is_image_token.any() or (is_image_token & (mask == 0)).any():
            raise NotPackableError("the call has pixel_values, and config.image_token_id is absent or masked")
        offsets = _find_entry_offsets(tensors, is_image_token)
        images = BatchImages(is_image_token, tensors, offsets, np.arange(batch.shape[0]))
        images._match_rows(batch)
        return images

    def _match_rows(self, batch: HostBatch) -> None:
        """Fill in `representatives`. Rows share images whole or not at all, and only within their prompts."""
        row_count, width = batch.shape
        prompt_ends = np.full(row_count, width)
        np.minimum.at(prompt_ends, batch.sources // width, batch.sources % width + 1)
        tokens = np.stack(list(batch.tokens.values())).reshape(-1, row_count, width)
        candidates: dict[bytes, list[int]] = defaultdict(list)
        for row in np.flatnonzero(self.is_image_token.any(1)).tolist():
            end = np.flatnonzero(self.is_image_token[row])[-1] + 1
            if end <= prompt_ends[row]:
                earlier = candidates[tokens[:, row, :end].tobytes()]
                self.representatives[row] = next((each for each in earlier if self._has_same_images(each, row)), row)
                earlier += [row] if self.representatives[row] == row else []

    def _has_same_images(self, first_row: int, second_row: int) -> bool:
        return all(
            torch.equal(*(tensor[slice(*self.offsets[name][row : row + 2])] for row in (first_row, second_row)))
            for name, tensor in self.tensors.items()
        )

    def get_token_classes(self) -> np.ndarray:
        """Return flat [rows x T] values that differ between image tokens which may not be shared."""
        return (self.is_image_token * (self.representatives[:, None] + 1)).ravel()

    def select_inputs(self, origins: np.ndarray, device: torch.device) -> dict[str, Tensor]:
        """Return the images of the packed row whose tokens have these indices in the flat batch."""
        token_rows = origins[self.is_image_token.ravel()[origins]] // self.is_image_token.shape[1]
        rows = np.array(list(dict.fromkeys(token_rows.tolist())))
        selected = {}
        for name, tensor in self.tensors.items():
            index = ranges(self.offsets[name][rows], np.diff(self.offsets[name])[rows])
            selected[name] = tensor[torch.from_numpy(index).to(tensor.device)].to(device)
        return selected

    def compute_positions(self, model: PreTrainedModel, batch: HostBatch) -> np.ndarray | None:
        """Return the padded batch's multimodal positions [axes, rows x T], or None if the model has none."""
        get_rope_index = getattr(model.base_model, "get_rope_index", None)
        if get_rope_index is None or "position_ids" in batch.tokens:
            return None
        available = {name: torch.from_numpy(values).view(batch.shape) for name, values in batch.tokens.items()}
        available |= {name: tensor.cpu() for name, tensor in self.tensors.items() if name != "pixel_values"}
        parameters = inspect.signature(get_rope_index).parameters
        try:
            positions = get_rope_index(**{name: available[name] for name in available.keys() & parameters})[0]
            return positions.reshape(len(positions), self.is_image_token.size).numpy()
        except Exception as error:  # If the call's inputs are at fault, the padded batch raises the model's own error.
            raise NotPackableError(f"its get_rope_index raises {error!r}") from error


def _find_entry_offsets(tensors: dict[str, Tensor], is_image_token: np.ndarray) -> dict[str, np.ndarray]:
    pixel_values, grid = tensors["pixel_values"], tensors.get("image_grid_thw")
    entry_count = len(pixel_values if grid is None else grid)
    token_counts = is_image_token.sum(1)
    run_counts = (np.diff(is_image_token.astype(int), prepend=0) == 1).sum(1)
    if pixel_values.ndim == 5 and "image_sizes" not in tensors:  # [rows, images, ...], padded with empty images
        counts = np.ones_like(token_counts)
    elif run_counts.sum() == entry_count:
        counts = run_counts
    elif (token_counts > 0).sum() == entry_count:
        counts = (token_counts > 0).astype(int)
    elif len(tensors) == 1 and not (token_counts * entry_count % token_counts.sum()).any():  # tiles of one size
        counts = token_counts * entry_count // token_counts.sum()
    else:
        counts = np.zeros_like(token_counts)
    offsets = dict.fromkeys(tensors, np.append(0, counts.cumsum()))
    if grid is not None and offsets["pixel_values"][-1] == entry_count:
        offsets["pixel_values"] = np.append(0, grid.prod(1).cumsum(0).cpu().numpy())[offsets["pixel_values"]]
    if any(offsets[name][-1] != len(tensor) for name, tensor in tensors.items()):
        raise NotPackableError("the image tokens do not show which entries of pixel_values belong to which row")
    return offsets
