"""The memory plan: its arithmetic, the memory that it takes and the matmuls that it spends."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rpo_kernels import fused_rpo_loss, select_tokens
from rpo_kernels.backends.contract import Transform
from rpo_kernels.head.plan import WorkspaceBudget, borrowed_steps, padded, plan_keeping

from .memory import peak_bytes
from .reference import Case
from .runners import Runner
from .test_logprobs import both_heads

MIB = 2**20


@settings(max_examples=300)
@given(
    tokens=st.integers(1, 70000),
    vocab_size=st.integers(1, 300000),
    gradient_row=st.integers(1, 8192).map(lambda channels: 2 * channels),
    workspace=st.integers(17, 30).map(lambda bits: 2**bits),
    tile=st.sampled_from([64, 128, 256, 512]),
)
def test_the_gradient_never_overwrites_what_it_still_needs(tokens, vocab_size, gradient_row, workspace, tile):
    budget = WorkspaceBudget(workspace, 2 * padded(tokens), 8 * tokens, tile)
    plan = plan_keeping(budget, vocab_size, gradient_row, budget.width(stored=True))
    assert 0 <= plan.borrowed < plan.kept <= vocab_size
    assert plan.offset + plan.borrowed * budget.stored <= vocab_size * gradient_row
    assert (plan.kept - plan.borrowed) * budget.stored <= max(workspace, tile * budget.stored)
    done = 0
    for count, step in enumerate(borrowed_steps(plan, budget, gradient_row)):
        assert done == step.start < step.stop
        assert step.stop * gradient_row <= plan.offset + step.start * budget.stored
        assert count < 24
        done = step.stop
    assert done == plan.borrowed
    assert all(
        part.stop - part.start <= plan.kept - plan.borrowed
        for part in budget.slices(plan.kept, vocab_size, stored=True)
    )


def step(runner, case, **options):
    reference = {"ref_hidden": case.hidden, "ref_weight": case.weight}
    loss = fused_rpo_loss(
        case.hidden, case.weight, case.labels, **reference, **{"backend": runner.backend} | options
    ).loss
    leaves = [part for part in (case.hidden, case.weight) if part.requires_grad]
    return torch.autograd.grad(loss, leaves) if loss.requires_grad else ()


def extra_bytes(runner, case, **options):
    if runner.is_interpreted:
        pytest.skip("too large for the interpreter")
    if runner.device == "cuda":
        step(runner, case.leaves(), **options)  # cuBLAS allocates its own workspace once.
    gradients = []
    peak = peak_bytes(lambda: gradients.extend(step(runner, case, **options)), torch.device(runner.device))
    return peak - sum(gradient.nbytes for gradient in gradients)


@both_heads
@pytest.mark.parametrize(("tokens", "workspace"), [(2000, 4 * MIB), (32000, 4 * MIB), (8000, 32 * MIB)])
def test_memory_is_the_workspace_and_a_few_token_buffers(runner, frozen, tokens, workspace):
    channels, vocab = 64, 4096
    case = runner.case(2, tokens // 2, channels, vocab, masked=0).leaves(frozen=frozen)
    buffers = 4 * tokens * channels * 4
    if runner.backend.name == "torch":
        buffers += 20 * MIB  # its unfused tile, of a fixed size
    # However small the workspace, a slice is one tile wide.
    one_tile = runner.backend.tile_width(case.hidden, Transform()) * tokens * 4
    assert extra_bytes(runner, case, workspace_bytes=workspace) <= max(workspace, one_tile) + buffers


@pytest.mark.parametrize("mode", ["frozen", "no_grad", "autocast", "transposed"])
def test_nothing_of_the_heads_size_is_allocated(runner, mode):
    case = runner.case(2, 16, 256, 65536, dtype=torch.float32 if mode == "autocast" else torch.bfloat16)
    if mode == "transposed":
        case.weight = case.weight.T.contiguous().T
    case = case.leaves(frozen=mode == "frozen")
    with torch.set_grad_enabled(mode != "no_grad"), torch.autocast(runner.device, torch.bfloat16, mode == "autocast"):
        assert extra_bytes(runner, case, workspace_bytes=4 * MIB) < case.weight.numel() * 2 / 4


def counting(runner):
    """A copy of the backend, and the list to which it adds the multiplications of each of its matmuls."""
    backend, work = copy.copy(runner.backend), []

    def project(tokens, head, *rest, **options):
        work.append(tokens.hidden.numel() * len(head.weight))
        return runner.backend.project(tokens, head, *rest, **options)

    def multiply(left, right, *rest, **options):
        work.append(left.numel() * right.shape[1])
        runner.backend.multiply(left, right, *rest, **options)

    backend.project, backend.multiply = project, multiply
    return backend, work


@pytest.mark.parametrize(
    ("frozen", "channels", "workspace", "least", "most"),
    [(True, 48, 2**17, 3, 3), (False, 48, 2**28, 4, 4), (False, 256, 2**19, 4, 4), (False, 24, 2**17, 4.1, 4.9)],
)
def test_matmuls_are_spent_on_scored_tokens_only(runner, frozen, channels, workspace, least, most):
    backend, work = counting(runner)
    case = runner.case(4, 50, channels, 8192, masked=0.7).leaves(frozen=frozen)
    step(runner, case, backend=backend, workspace_bytes=workspace)
    granule = getattr(backend, "tokens_per_program", backend.blocking(case.hidden).granule)
    scored = -(-(case.labels[:, 1:] != -100).sum().item() // granule) * granule
    assert least <= sum(work) / (scored * case.weight.numel()) <= most


@pytest.mark.parametrize(
    ("channels", "vocab", "softcap", "by_default", "workspace_mib"),
    [
        (576, 49152, None, 4.80, 720),
        (896, 151936, None, 4.89, 2144),
        (2048, 128256, None, 4.82, 1536),
        (4096, 32000, None, 4.51, 272),
        (4096, 128256, None, 4.70, 1056),
        (3584, 256000, 30.0, 4.76, 2416),
    ],
)
def test_matmuls_of_one_long_pair_on_hopper(channels, vocab, softcap, by_default, workspace_mib):
    """The table in docs/kernel.md. The plan reads no value, so it runs on the meta device without its kernels."""
    gpu = pytest.importorskip("rpo_kernels.backends.gpu", exc_type=ImportError)
    hopper = gpu.TritonBackend(gpu.configs.ARCHITECTURES["sm_90"], torch.device("cpu"))
    hopper.launch = hopper.multiply = lambda *_, **__: None
    hopper._hopper_call = lambda *_: (None, 0, {})
    labels = torch.zeros(2, 8193, dtype=torch.long)
    labels[1, 7681:] = -100
    hidden, weight = (
        torch.empty(*shape, channels, dtype=torch.bfloat16, device="meta") for shape in ([2, 8193], [vocab])
    )
    case = Case(hidden, weight, select_tokens(labels, vocab, bucket=1).to("meta")).leaves()

    def matmuls(**options):
        backend, work = counting(Runner(hopper, "meta"))
        step(Runner(backend, "meta"), case, softcap=softcap, **options)
        return sum(work) / ((8192 + 7680) * weight.numel())

    assert matmuls() == pytest.approx(by_default, abs=0.005)
    assert matmuls(workspace_bytes=workspace_mib * MIB) <= 4.5
