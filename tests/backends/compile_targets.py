"""Run apart from the interpreted tests: compiles one table entry's kernels and prints what they need, as JSON."""

import itertools
import json
import sys
from unittest import mock

import torch

from rpo_kernels import fused_rpo_loss, token_logprobs
from rpo_kernels.backends.gpu.attention import TreeAttention
from rpo_kernels.backends.gpu.configs import ARCHITECTURES
from rpo_kernels.head.eight_bit import _Attempt
from rpo_kernels.logprobs import STATS
from rpo_kernels.loss_types import LOSS_TYPES
from rpo_kernels.objective import SFT_REDUCTIONS

from ..reference import make_case
from .eight_bit_support import with_eight_bit_at_any_size
from .offline import CompilingBackend, resources

# The tuned tiles, and the portable ones on the NVIDIA and AMD cards with the least shared memory.
ATTENTION_SHAPES = {
    "sm_90": [(torch.bfloat16, 128)],
    "sm_86": [(torch.bfloat16, 256)],
    "gfx942": [(torch.bfloat16, 128)],
}


def step(backend, case, frozen=False, bonus=False, **options):
    case = case.leaves(frozen=frozen)
    tokens = token_logprobs(case.hidden, case.weight, case.labels, bias=case.bias, backend=backend, **options)
    (tokens.entropy if bonus else tokens.logprobs).sum().backward()


def describe(compiled):
    needs = {"name": compiled.name, "shared": compiled.metadata.shared}
    if "ptx" in compiled.asm:
        instructions = ("wgmma", "cp.async.bulk.tensor", "cp.async", "mma", "atom.", "red.")
        needs["instructions"] = [
            name
            for name in instructions
            if any(word.startswith((name, f"tcgen05.{name}")) for word in compiled.asm["ptx"].split())
        ]
        needs["spilled"] = resources(compiled).spilled_bytes
    return needs


def compile_entry(name):
    architecture = ARCHITECTURES[name]
    if architecture.eight_bit:
        architecture = with_eight_bit_at_any_size(architecture)
    backend = CompilingBackend(architecture)
    shapes = [(torch.bfloat16, max(least, 576)) for least in architecture.sixteen_bit] + [(torch.float32, 576)]
    # Only Hopper is checked for spills, so elsewhere the lightest and the heaviest variant will do, and in
    # float32 the heaviest.
    is_hopper = name.startswith("sm_90")
    variants = ({}, {"stats": STATS}, {"stats": STATS, "softcap": 30.0})[:: 1 if is_hopper else 2]
    for dtype, channels in shapes:
        for options in variants if is_hopper or dtype == torch.bfloat16 else variants[-1:]:
            bonus = bool(options) and (is_hopper or dtype == torch.bfloat16)
            step(backend, make_case(2, 8, channels, 300, dtype=dtype, bias=bool(options)), bonus=bonus, **options)
    step(backend, make_case(2, 8, 100, 300, dtype=torch.float16))
    if architecture.eight_bit:
        for options in ({}, {"softcap": 30.0}):
            case = make_case(2, 8, 4096, 300, dtype=torch.bfloat16, bias=bool(options))
            with mock.patch.object(_Attempt, "check"):  # There are no results to check.
                step(backend, case, frozen=True, eight_bit=True, **options)
                with torch.no_grad():
                    token_logprobs(case.hidden, case.weight, case.labels, backend=backend, eight_bit=True, **options)
    case = make_case(2, 8, 100, 300, dtype=torch.float16)
    backend.probe(case.hidden.device, torch.bfloat16)
    # The loss kernel is the same on every card, and these three losses use each of its operations.
    loss_types = LOSS_TYPES if name == "sm_90" else ("hinge", "ipo", "orpo")
    for loss_type, reduction in zip(loss_types, itertools.cycle(SFT_REDUCTIONS)):
        options = {"ref_logps": torch.zeros(2), "loss_type": loss_type, "sft_reduction": reduction, "backend": backend}
        smoothing = 0.1 * (loss_type in ("exo_pair", "udpo"))
        fused_rpo_loss(case.hidden, case.weight, case.labels, label_smoothing=smoothing, **options)
    compile_attention(backend, ATTENTION_SHAPES.get(name, ()))
    return [describe(compiled) for compiled in backend.compiled.values()]


def compile_attention(backend, shapes):
    layout = torch.zeros(2, 8, dtype=torch.int32)
    for dtype, head_size in shapes:
        kernels, tensor = TreeAttention(backend, *layout, 0.1), torch.zeros(8, 2, head_size, dtype=dtype)
        kernels.run_backward(*[tensor] * 4, *kernels.run_forward(tensor, tensor, tensor, None), sinks=None)


def count_compilations():
    """After the first length, and after 50 more that pass through every kind of plan."""
    backend, counts = CompilingBackend(ARCHITECTURES["sm_90"]), []
    for length in range(1, 1100, 21):
        for frozen in (False, True):
            step(
                backend,
                make_case(1, length + 1, 64, 2001, dtype=torch.bfloat16, masked=0),
                frozen,
                workspace_bytes=2**18,
            )
        counts.append(len(backend.compiled))
    return counts


if __name__ == "__main__":
    print(
        json.dumps(
            {"lengths": count_compilations()} | {name: compile_entry(name) for name in sys.argv[1:] or ARCHITECTURES}
        )
    )
