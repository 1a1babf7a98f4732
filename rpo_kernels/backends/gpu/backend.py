"""Launches the Triton kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..contract import ExponentOffsetRule, Head, PairFormula, Softmax, Tokens, Transform, UnscaledGradient, field_count
from ..plain import Backend
from .configs import Architecture, TileConfig
from .formula import evaluate
from .merge import merge_kernel
from .probe import probe_kernel
from .project import project_kernel
from .rows import hidden_gradient_kernel, place_kernel, prepare_kernel, scale_kernel, sum_kernel
from .triton_compat import Launcher

_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_ROW_BLOCK = 256
_Call = tuple[Any, int, dict[str, Any]]  # a kernel, its number of programs, and the arguments that are its own


class TritonBackend(Backend):
    """Where a tensor is absent, a kernel gets a stand-in of its type and a count of 0."""

    name = "triton"
    copies_of_sums = 1
    reads_addresses = True
    # In the small kernels. Tokens are padded to a multiple of it, since cuBLAS is several times slower on odd sizes.
    tokens_per_program = 16

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self.architecture = architecture
        self._launcher = Launcher(device, is_amd=architecture.target[0] == "hip")
        self.multiprocessors = (
            torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
        )
        # Three passes on tensor cores come close to float32's accuracy.
        self.precision = "tf32x3" if architecture.target[0] == "cuda" else "ieee"
        # Left alone, some versions of ptxas spill in `prepare_kernel` to stay at 64 registers.
        self._roomy = {"maxnreg": 255} if architecture.target[0] == "cuda" else {}
        self._config = functools.cache(architecture.config)
        self._storing: set[object] = set()

    def probe(self, device: torch.device, dtype: torch.dtype) -> None:
        """Raises whatever keeps Triton from compiling and launching a kernel here."""
        square, out = (torch.zeros(16, 16, dtype=each, device=device) for each in (dtype, torch.float32))
        self.launch(probe_kernel, 1, square=square, out=out, SIDE=16)

    def token_granule(self, hidden: Tensor) -> int:
        return self.tokens_per_program

    def tile_width(self, hidden: Tensor, transform: Transform) -> int:
        return self._config(hidden.dtype, hidden.shape[1], transform.softcap is not None).width

    def share_of_logits(self, hidden: Tensor) -> float:
        return 0

    def storage_dtype(self, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        return dtype

    def reads(self, matrix: Tensor) -> bool:
        return matrix.data_ptr() % 16 == 0 and self.reads_strides(matrix)

    def reads_strides(self, matrix: Tensor) -> bool:
        row, column = matrix.stride()
        return column == 1 and row >= matrix.shape[1] and row * matrix.itemsize % 16 == 0

    def select_quantized_forward(self, count: int, weight: Tensor, transform: Transform, workspace_bytes: int) -> Any:
        from .eight_bit.forward import QuantizedForward

        return QuantizedForward if QuantizedForward.is_faster(self, count, weight, transform, workspace_bytes) else None

    def prepare(
        self,
        hidden: Tensor,
        sources: Tensor,
        targets: Tensor,
        head: Head,
        transform: Transform,
        dtype: torch.dtype,
        *,
        has_filler: bool = False,
    ) -> Tokens:
        count, (entries, channels) = sources.shape[0], head.weight.shape
        programs = _ceil_div(count, self.tokens_per_program)
        padded, stride = programs * self.tokens_per_program, _ceil_div(channels, 8) * 8
        tokens = Tokens(
            hidden.new_empty_strided((padded, channels), (stride, 1), dtype=dtype),
            targets.new_empty(padded),
            hidden.new_empty(padded, dtype=torch.float32),
        )
        self.launch(
            prepare_kernel,
            programs,
            hidden=hidden,
            weight=head.weight,
            gathered=tokens.hidden,
            bias=tokens.target_activations if head.bias is None else head.bias,
            sources=sources,
            targets=targets,
            padded_targets=tokens.targets,
            activations=tokens.target_activations,
            token_count=count,
            entry_count=entries,
            first_entry=head.start,
            squash=transform.squash,
            CHANNELS=channels,
            GATHERED_STRIDE=stride,
            WEIGHT_STRIDE=head.weight.stride(0),
            WEIGHT_STEP=head.weight.stride(1),
            BIASED=head.bias is not None,
            CAPPED=transform.softcap is not None,
            PRECISION=self.precision,
            BLOCK_T=self.tokens_per_program,
            BLOCK_H=self.architecture.float32.channels if dtype == torch.float32 else 128,
            num_warps=2,
            num_stages=3,
            **self._roomy,
        )
        return tokens

    def project(
        self,
        tokens: Tokens,
        head: Head,
        transform: Transform,
        *,
        out: Tensor | None = None,
        floor: Tensor | None = None,
        stats: bool = False,
        tilt: Tensor | None = None,
    ) -> Tensor:
        hidden = tokens.hidden
        (count, channels), entries = hidden.shape, head.weight.shape[0]
        if out is not None and out.shape != (entries, count):
            raise ValueError(f"out must have shape {[entries, count]}, not {list(out.shape)}")
        config = self._config(hidden.dtype, channels, transform.softcap is not None, out is not None)
        variant = (hidden.dtype, head.bias is None, transform.softcap is None, stats)
        if config.kind == "hopper" and out is not None and tilt is None and variant not in self._storing:
            # A longer batch will leave some of E unstored, and must not stop to compile for that.
            self._storing.add(variant)
            self.project(tokens, head, transform, stats=stats)
        if head.bias is not None:
            head = head._replace(bias=torch.nn.functional.pad(head.bias, (0, -entries % config.entries)))
        return self.launch_project(config, tokens, head, transform, out, floor, stats, tilt=tilt)

    def launch_project(
        self,
        config: TileConfig,
        tokens: Tokens,
        head: Head,
        transform: Transform,
        out: Tensor | None,
        floor: Tensor | None,
        stats: bool = False,
        scales: tuple[Tensor, Tensor] | None = None,
        tilt: Tensor | None = None,
    ) -> Tensor:
        """int8 operands come with the entries' and the tokens' `scales`, and their sums include the peak."""
        hidden, weight = tokens.hidden, head.weight
        count, entries = hidden.shape[0], weight.shape[0]
        rule = ExponentOffsetRule.for_storage(hidden.dtype if out is None else out.dtype)
        fields = field_count(stats) if scales is None else 3 + (transform.softcap is not None)
        sums = hidden.new_empty((fields, _ceil_div(entries, config.width), count), dtype=torch.float32)
        token_tiles = _ceil_div(count, config.tokens)
        call = self._hopper_call if config.kind == "hopper" else self._general_call
        kernel, programs, own = call(config, token_tiles * _ceil_div(entries, config.entries), hidden, weight, out)
        entry_scales, token_scales = scales or (sums, sums if tilt is None else tilt)
        self.launch(
            kernel,
            programs,
            bias=sums if head.bias is None else head.bias,
            entry_scales=entry_scales,
            token_scales=token_scales,
            targets=tokens.targets,
            target_activations=tokens.target_activations,
            floors=tokens.targets.view(torch.float64) if floor is None else floor,
            sums=sums,
            token_count=count,
            entry_count=entries,
            floor_count=0 if floor is None else count,
            first_entry=head.start,
            group_size=_ceil_div(token_tiles, _ceil_div(count, config.group_tokens)),
            out_vectors=0 if out is None else out.stride(0) // 8,
            squash=transform.squash,
            bits_gain=transform.bits_gain,
            BIASED=head.bias is not None,
            CAPPED=transform.softcap is not None,
            STATS=stats,
            TILTED=tilt is not None,
            HEADROOM=rule.headroom,
            FLOOR=rule.floor,
            num_warps=config.warps,
            **own,
        )
        return sums

    def _hopper_call(self, config: TileConfig, tiles: int, hidden: Tensor, weight: Tensor, out: Tensor | None) -> _Call:
        hopper = _hopper()
        matrices = _build_descriptors(hopper.descriptor, config, hopper.ROWS.value, hidden, weight, out)
        constants = {"STAGES": config.stages, "STORES": out is not None}
        return hopper.hopper_kernel, min(tiles, self.multiprocessors), matrices | constants

    def _general_call(
        self, config: TileConfig, tiles: int, hidden: Tensor, weight: Tensor, out: Tensor | None
    ) -> _Call:
        matrices = {"hidden": hidden, "weight": weight, "out": hidden if out is None else out}
        if config.kind == "tma":
            matrices = _build_descriptors(TensorDescriptor.from_tensor, config, config.tokens, hidden, weight, out)
        constants = {
            "CHANNELS": hidden.shape[1],
            "HIDDEN_STRIDE": hidden.stride(0),
            "WEIGHT_STRIDE": weight.stride(0),
            "PRECISION": self.precision,
            "BLOCK_T": config.tokens,
            "BLOCK_V": config.entries,
            "BLOCK_H": config.channels,
            "TMA": config.kind == "tma",
            "SCALED": hidden.dtype == torch.int8,
            "num_stages": config.stages,
        }
        return project_kernel, tiles, matrices | constants

    def merge(
        self,
        tokens: Tokens,
        tile_sums: Tensor,
        earlier: Softmax | None,
        transform: Transform,
        *,
        stored: Tensor | None = None,
        block: Tensor | None = None,
        unscaled_grad: Tensor | None = None,
    ) -> Softmax:
        hidden = tokens.hidden
        fields, tiles, count = tile_sums.shape
        sums = hidden.new_empty((fields, count), dtype=torch.float64)
        results = hidden.new_empty((3, count), dtype=torch.float32)
        rows = block if stored is None else stored
        self.launch(
            merge_kernel,
            _ceil_div(count, self.tokens_per_program),
            tile_sums=tile_sums,
            earlier=sums if earlier is None else earlier.sums,
            sums=sums,
            results=results,
            target_activations=tokens.target_activations,
            stored=hidden if stored is None else stored,
            carried_block=hidden if block is None else block,
            unscaled_grad=results if unscaled_grad is None else unscaled_grad,
            token_count=count,
            tile_count=tiles,
            has_earlier=int(earlier is not None),
            stored_rows=0 if stored is None else stored.shape[0],
            block_rows=0 if block is None else block.shape[0],
            grad_channels=0 if unscaled_grad is None else unscaled_grad.shape[1],
            row_stride=0 if rows is None else rows.stride(0),
            CAPPED=transform.softcap is not None,
            STATS=fields > field_count(stats=False),
            HEADROOM=ExponentOffsetRule.for_storage(hidden.dtype).headroom,
            WIDTH=self.tile_width(hidden, transform),
            BLOCK_T=self.tokens_per_program,
            TILES=64,
            num_warps=8,
        )
        return Softmax(sums, *results.unbind())

    def sum_runs(self, values: Tensor, bounds: Tensor) -> Tensor:
        sums = values.new_empty(bounds.shape[0] - 1)
        self.launch(sum_kernel, sums.shape[0], values=values, bounds=bounds, sums=sums, BLOCK_T=1024)
        return sums

    def place_targets(self, block: Tensor, start: int, targets: Tensor, target_entries: Tensor) -> None:
        entries, count = block.shape
        self.launch(
            place_kernel,
            _ceil_div(count, _ROW_BLOCK),
            block=block,
            targets=targets,
            target_entries=target_entries,
            token_count=count,
            entry_count=entries,
            first_entry=start,
            row_stride=block.stride(0),
            BLOCK_T=_ROW_BLOCK,
        )

    def scale_rows(self, rows: Tensor, coefficients: Tensor, dtype: torch.dtype) -> Tensor:
        out = rows.new_empty(rows.shape, dtype=dtype)
        self.launch(
            scale_kernel,
            self._row_programs(rows),
            rows=rows,
            out=out,
            coefficients=coefficients,
            token_count=coefficients.shape[0],
            CHANNELS=rows.shape[1],
            STRIDE=rows.stride(0),
            BLOCK_T=self.tokens_per_program,
            BLOCK_H=_ROW_BLOCK,
        )
        return out

    def write_hidden_gradient(
        self,
        out: Tensor,
        sources: Tensor,
        coefficients: Tensor,
        gradient: UnscaledGradient,
        head: Head,
        dtype: torch.dtype,
        *,
        has_filler: bool = False,
    ) -> None:
        self.launch(
            hidden_gradient_kernel,
            self._row_programs(gradient.non_target),
            non_target=gradient.non_target,
            weight=head.weight,
            out=out,
            sources=sources,
            coefficients=coefficients,
            targets=gradient.targets,
            target_entries=gradient.target_entries,
            token_count=sources.shape[0],
            entry_count=head.weight.shape[0],
            first_entry=head.start,
            WEIGHT_STRIDE=head.weight.stride(0),
            WEIGHT_STEP=head.weight.stride(1),
            CHANNELS=out.shape[1],
            DTYPE=_DTYPES[dtype],
            BLOCK_T=self.tokens_per_program,
            BLOCK_H=_ROW_BLOCK,
        )

    def evaluate(self, formula: PairFormula, *tensors: Tensor) -> Sequence[Tensor]:
        return evaluate(self.launch, formula, tensors)

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        self._launcher.launch(kernel, programs, arguments)

    def _row_programs(self, matrix: Tensor) -> int:
        count, channels = matrix.shape
        return count // self.tokens_per_program * _ceil_div(channels, _ROW_BLOCK)


def _build_descriptors(
    describe: Callable[..., Any], config: TileConfig, rows: int, hidden: Tensor, weight: Tensor, out: Tensor | None
) -> dict[str, Any]:
    """TMA descriptors. E leaves in blocks of `rows` tokens, which in 8 bits are its rows."""
    block = [rows, config.width] if hidden.dtype == torch.int8 else [config.width, rows]
    return {
        "hidden": describe(hidden, [config.tokens, config.channels]),
        "weight": describe(weight, [config.entries, config.channels]),
        "out": describe(hidden if out is None else out, block),
    }


@functools.cache
def _hopper() -> Any:
    """Imported late, since other cards must not depend on Gluon."""
    from . import hopper

    return hopper


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
