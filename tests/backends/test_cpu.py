"""The C++ kernels, in every variant that this machine runs, against the contract in float64."""

from __future__ import annotations

import math
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import Tensor

from rpo_kernels.backends.contract import Field, Head, Tokens, Transform
from rpo_kernels.backends.cpu import CpuBackend, variants
from rpo_kernels.backends.plain import Backend

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
PLAIN = Transform()
CAPPED = Transform(logit_scale=0.7, softcap=5.0, temperature=1.3)


class Reference(Backend):
    def tile_width(self, hidden: Tensor, transform: Transform) -> int:
        return CpuBackend().tile_width(hidden, transform)


@pytest.fixture(params=variants())
def backend(request: pytest.FixtureRequest) -> CpuBackend:
    return CpuBackend(request.param)


@pytest.fixture(autouse=True)
def seed_and_restore_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def make_problem(
    count: int, channels: int, entries: int, dtype: torch.dtype, transform: Transform = PLAIN
) -> tuple[Tokens, Head]:
    hidden = torch.randn(count, channels).to(dtype)
    weight = (torch.randn(entries, channels) * 2 / math.sqrt(channels)).to(dtype)
    bias, targets = torch.randn(entries), torch.randint(entries, (count,))
    head = Head(weight, bias)
    return Backend().prepare(hidden, torch.arange(count), targets, head, transform, dtype), head


def assert_projects_as_float64(
    backend: CpuBackend, tokens: Tokens, head: Head, transform: Transform, floor: Tensor | None = None
) -> Tensor:
    count, storage = len(tokens.hidden), backend.storage_dtype(tokens.hidden.dtype, tokens.hidden.device)
    padded = torch.full((len(head.weight) + 1, count + 5), -1.0, dtype=storage)
    out = padded[:-1, :count]
    sums = backend.project(tokens, head, transform, out=out, floor=floor, stats=True)

    expected_out = torch.empty(out.shape, dtype=torch.float64)
    expected = Reference().project(
        Tokens(tokens.hidden.double(), tokens.targets, tokens.target_activations.double()),
        Head(head.weight.double(), None if head.bias is None else head.bias.double(), head.start),
        transform,
        out=expected_out,
        floor=floor,
        stats=True,
    )
    assert torch.equal(sums[Field.LIFT].double(), expected[Field.LIFT])
    torch.testing.assert_close(sums[Field.TOTAL].double(), expected[Field.TOTAL], rtol=2e-5, atol=0)
    torch.testing.assert_close(sums[Field.SQUARES].double(), expected[Field.SQUARES], rtol=4e-5, atol=0)
    torch.testing.assert_close(sums[Field.PEAK].double(), expected[Field.PEAK], rtol=0, atol=2e-5)
    # These two sum terms of both signs, so their error goes with the terms' size.
    torch.testing.assert_close(sums[Field.GAPS].double(), expected[Field.GAPS], rtol=2e-6, atol=5e-4)
    error = (sums[Field.WEIGHTED_GAPS] - expected[Field.WEIGHTED_GAPS]).abs()
    assert (error <= 2e-5 * expected[Field.TOTAL] * (1 + expected[Field.PEAK].nan_to_num(neginf=0).abs())).all()
    torch.testing.assert_close(out.double(), expected_out, rtol=torch.finfo(storage).eps / 2 + 2e-5, atol=0)
    assert (padded[-1] == -1).all() and (padded[:, count:] == -1).all()
    return sums


def layouts(matrix: Tensor) -> list[Tensor]:
    """Copies that are transposed, unaligned, and spaced out on both axes, with NaN around their elements."""
    rows, columns = matrix.shape
    around = matrix.new_full((2, 2 * rows + 1, 3 * columns + 1), math.nan)
    views = [around[0, :rows, 1 : columns + 1], around[1, 1::2, 1::3]]
    return [matrix.T.contiguous().T, *(view.copy_(matrix) for view in views)]


@pytest.mark.parametrize("transform", [PLAIN, CAPPED], ids=["plain", "capped"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 100, 7), (17, 33, 257), (81, 1301, 300), (625, 64, 519)], ids=str)
def test_project_matches_float64(
    backend: CpuBackend, shape: tuple[int, int, int], dtype: torch.dtype, transform: Transform
) -> None:
    tokens, head = make_problem(*shape, dtype, transform)
    assert_projects_as_float64(backend, tokens, head, transform)


def test_project_takes_a_negative_scale_and_no_bias(backend: CpuBackend) -> None:
    tokens, head = make_problem(20, 40, 300, torch.bfloat16)
    assert_projects_as_float64(backend, tokens, head._replace(bias=None), Transform(logit_scale=-0.5))


def test_a_large_cap_keeps_small_logits_precise(backend: CpuBackend) -> None:
    transform = Transform(softcap=1e4)
    assert_projects_as_float64(backend, *make_problem(20, 40, 300, torch.float32, transform), transform)


def test_a_floor_replaces_the_rules(backend: CpuBackend) -> None:
    floor = torch.arange(-10, 10, dtype=torch.float64)
    sums = assert_projects_as_float64(backend, *make_problem(20, 40, 300, torch.bfloat16), PLAIN, floor)
    assert (sums[Field.LIFT] == floor).all()


@pytest.mark.parametrize("gap", [-1e4, -130.0, -125.5, -30.25, 47.5, 48.5, 150.25, 1e4, 1e6])
def test_the_lift_keeps_any_gap_in_range(backend: CpuBackend, gap: float) -> None:
    tokens = Tokens(torch.tensor([[gap]]), torch.tensor([0]), torch.zeros(1))
    sums = backend.project(tokens, Head(torch.tensor([[0.0], [1.0]]), None), Transform(logit_scale=math.log(2)))
    lift = max(math.ceil(gap) - 48, 0)
    assert sums[Field.LIFT].item() == lift
    assert sums[Field.TOTAL].item() == pytest.approx(2 ** (gap - lift), rel=2e-7, abs=2**-126)


@pytest.mark.parametrize("transform", [PLAIN, CAPPED], ids=["plain", "capped"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_reaches_its_own_totals_only(backend: CpuBackend, dtype: torch.dtype, transform: Transform) -> None:
    tokens, head = make_problem(20, 33, 600, dtype, transform)
    tokens.targets.clamp_(max=255)
    tokens.hidden[3, 32] = tokens.target_activations[18] = head.weight[300, 0] = math.nan
    expected = torch.zeros(3, 20, dtype=torch.bool)
    expected[:, [3, 18]] = expected[1] = True
    assert torch.equal(backend.project(tokens, head, transform)[Field.TOTAL].isnan(), expected)


def test_a_bias_of_minus_infinity_removes_an_entry(backend: CpuBackend) -> None:
    tokens, head = make_problem(20, 33, 100, torch.bfloat16)
    tokens.targets.clamp_(max=89)
    bias = torch.zeros(100).index_fill_(0, torch.arange(90, 100), -math.inf)
    masked = backend.project(tokens, Head(head.weight, bias), PLAIN, stats=True)
    shorter = backend.project(tokens, Head(head.weight[:90], None), PLAIN, stats=True)
    fields = [field for field in Field if field != Field.GAPS]
    assert torch.equal(masked[fields], shorter[fields])


@pytest.mark.parametrize("transform", [PLAIN, CAPPED], ids=["plain", "capped"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sums_depend_on_their_token_and_tile_only(
    backend: CpuBackend, dtype: torch.dtype, transform: Transform
) -> None:
    tokens, head = make_problem(130, 701, 700, dtype, transform)
    torch.set_num_threads(1)
    expected = backend.project(tokens, head, transform)

    out = torch.empty(700, 130, dtype=backend.storage_dtype(dtype, expected.device))
    assert torch.equal(backend.project(tokens, head, transform, out=out, stats=True)[: Field.PEAK], expected)
    for rows in (slice(0, 1), slice(7, 30), slice(5, None, 3)):
        some = Tokens(*(tensor[rows] for tensor in tokens))
        assert torch.equal(backend.project(some, head, transform), expected[:, :, rows])
    assert head.bias is not None
    tail = Head(head.weight[256:], head.bias[256:], start=256)
    assert torch.equal(backend.project(tokens, tail, transform), expected[:, 1:])
    for hidden, weight in zip(layouts(tokens.hidden), layouts(head.weight), strict=True):
        assert torch.equal(
            backend.project(tokens._replace(hidden=hidden), head._replace(weight=weight), transform), expected
        )
    for threads in (2, 7):
        torch.set_num_threads(threads)
        assert torch.equal(backend.project(tokens, head, transform), expected)


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize(
    ("left_dtype", "right_dtype"),
    [(torch.bfloat16, torch.bfloat16), *((torch.float32, dtype) for dtype in DTYPES)],
    ids=str,
)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 0, 5), (0, 3, 5), (270, 67, 50), (19, 2601, 1100)], ids=str)
def test_multiply_is_exact_on_whole_numbers(
    backend: CpuBackend, shape: tuple[int, int, int], left_dtype: torch.dtype, right_dtype: torch.dtype, add: bool
) -> None:
    """The sums need more bits than bfloat16 has, so a partial product that was rounded would show."""
    rows, depth, columns = shape
    left = torch.randint(-50, 50, (rows, depth)).to(left_dtype)
    right = torch.randint(-50, 50, (depth, columns)).to(right_dtype)
    expected = left.double() @ right.double() + 7 * add
    for pair in [(left, right), *zip(layouts(left), layouts(right), strict=True)]:
        out = torch.full((rows, columns), 7.0 if add else math.nan)
        backend.multiply(*pair, out, add=add)
        assert torch.equal(out.double(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_multiply_rounds_once(backend: CpuBackend, dtype: torch.dtype) -> None:
    left = torch.randint(-20, 20, (70, 1501)).to(backend.storage_dtype(dtype, torch.device("cpu")))
    right = torch.randint(-20, 20, (1501, 53)).to(dtype)
    out = torch.empty(70, 53, dtype=dtype)
    backend.multiply(left, right, out)
    assert torch.equal(out, (left.double() @ right.double()).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_converts_as_in_torch(backend: CpuBackend, dtype: torch.dtype) -> None:
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[None]
    one, widen_operand = torch.ones(1, 1), torch.empty(values.shape)
    backend.multiply(one, values, widen_operand)
    torch.testing.assert_close(widen_operand, values.float(), rtol=0, atol=0, equal_nan=True)

    ties = (widen_operand.double()[:, 1:] + widen_operand[:, :-1]).div(2).float()
    beside_ties = [ties.nextafter(torch.tensor(limit)) for limit in (-math.inf, math.inf)]
    wide = torch.cat([widen_operand, ties, *beside_ties, torch.tensor([[65519.0, 65520.0, 1e5, 3.4e38]])], dim=1)
    # AVX512-BF16 takes a subnormal float32 for zero.
    wide[wide.abs() < torch.finfo(torch.float32).tiny] = 0
    rounded = torch.empty(wide.shape, dtype=dtype)
    backend.multiply(one, wide, rounded)
    torch.testing.assert_close(rounded, wide.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_multiply_does_not_depend_on_the_thread_count(backend: CpuBackend) -> None:
    left, right = torch.randn(900, 300).bfloat16().T, torch.randn(900, 130).bfloat16()
    results = torch.empty(3, 300, 130)
    for threads, out in zip((1, 2, 7), results, strict=True):
        torch.set_num_threads(threads)
        backend.multiply(left, right, out)
    assert (results == results[0]).all()


def test_offsets_past_2_to_the_31(backend: CpuBackend) -> None:
    tokens, head = make_problem(20, 33, 3, torch.bfloat16)
    # Only the pages that are written take memory.
    spread = torch.empty_strided((3, 33), (2**30 + 1, 1), dtype=torch.bfloat16).copy_(head.weight)
    assert torch.equal(
        backend.project(tokens, head._replace(weight=spread), PLAIN), backend.project(tokens, head, PLAIN)
    )


def test_calls_from_several_python_threads() -> None:
    backend, problems = CpuBackend(), [make_problem(100, 64, 2000, torch.bfloat16) for _ in range(12)]
    expected = [backend.project(*problem, PLAIN) for problem in problems]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda problem: backend.project(*problem, PLAIN), problems), expected))


def test_a_forked_child_runs_on_several_threads() -> None:
    script = """
import os, signal, torch
from rpo_kernels.backends.cpu import CpuBackend

torch.set_num_threads(3)
left, right, out = torch.ones(600, 50), torch.ones(50, 20), torch.zeros(600, 20)
CpuBackend().multiply(left, right, out)
if os.fork() == 0:
    signal.alarm(60)
    CpuBackend().multiply(left, right, out, add=True)
    os._exit(out.tolist() != [[100] * 20] * 600)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_variants_follow_the_processor() -> None:
    assert variants()[-1] == "portable"
    assert CpuBackend().variant == variants()[0]
    assert ("avx512" in variants()) >= (torch.backends.cpu.get_cpu_capability() == "AVX512")
    with pytest.raises(ValueError, match="variant must be one of"):
        CpuBackend("mmx")


def test_arguments_are_checked_before_the_kernel_runs() -> None:
    backend, (tokens, head) = CpuBackend(), make_problem(5, 8, 9, torch.float32)
    with pytest.raises(ValueError, match=r"weight must be \[9, 8\] on the CPU, got \[9, 7\]"):
        backend.project(tokens, head._replace(weight=head.weight[:, :7]), PLAIN)
    with pytest.raises(ValueError, match=r"weight must be .* on meta"):
        backend.project(tokens, head._replace(weight=head.weight.to("meta")), PLAIN)
    with pytest.raises(ValueError, match=r"targets must be \[5\]"):
        backend.project(tokens._replace(targets=tokens.targets[:4]), head, PLAIN)
    with pytest.raises(ValueError, match="out must have dense rows"):
        backend.project(tokens, head, PLAIN, out=torch.empty(5, 9).T)
    with pytest.raises(TypeError, match="hidden must have one of the dtypes"):
        backend.project(tokens._replace(hidden=tokens.hidden.double()), head, PLAIN)
    with pytest.raises(ValueError, match=r"out must be \[9, 5\]"):
        backend.multiply(head.weight, tokens.hidden.T, torch.empty(9, 4))
