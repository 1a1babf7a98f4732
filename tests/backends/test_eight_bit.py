"""The 8-bit path, with its size limits lifted. Without a GPU it runs in the interpreter."""

import gc
import math
import weakref
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy, normalize
from torch.utils.checkpoint import checkpoint

from rpo_kernels import fused_rpo_loss, select_tokens, token_logprobs
from rpo_kernels.head import eight_bit
from rpo_kernels.head.calls import score_rows
from rpo_kernels.hf.request import split_keywords

from ..reference import Case, reference_tokens
from ..runners import RUNNERS
from ..synthetic import trained_looking

pytest.importorskip("rpo_kernels.backends.gpu", exc_type=ImportError)

from rpo_kernels.backends.gpu import TritonBackend
from rpo_kernels.backends.gpu.eight_bit.forward import QuantizedForward
from rpo_kernels.backends.gpu.eight_bit.fp8_head import get_fp8_head

from .eight_bit_support import error_measures, with_eight_bit_at_any_size

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
pytestmark = pytest.mark.skipif(
    ON_GPU and ("triton" not in RUNNERS or not RUNNERS["triton"].backend.architecture.eight_bit), reason="needs Hopper"
)
# The interpreter's time goes by tokens times slices. Both leave ragged tiles, and three slices.
LENGTHS, CHANNELS, VOCAB, SLICE = ([(3, 400, 331)], 1040, 20011, 8192) if ON_GPU else ([(1, 8, 7)], 144, 601, 256)


@pytest.fixture(autouse=True)
def narrow_slices(monkeypatch):
    monkeypatch.setattr(QuantizedForward, "max_entries", SLICE)


class Watched(TritonBackend):
    def __init__(self, **limits):
        architecture = with_eight_bit_at_any_size(RUNNERS["triton"].backend.architecture)
        super().__init__(replace(architecture, eight_bit=replace(architecture.eight_bit, **limits)), DEVICE)
        self.refined, self.projected_exactly = 0, False

    def project(self, *arguments, **options):
        self.projected_exactly = True
        return super().project(*arguments, **options)

    def launch(self, kernel, programs, **arguments):
        self.refined += kernel.fn.__name__ == "refine_kernel"
        super().launch(kernel, programs, **arguments)


def peaked_case(lengths=LENGTHS, vocab=VOCAB):
    hidden, weight, labels = trained_looking(lengths, CHANNELS, vocab, DEVICE)
    return Case(hidden.bfloat16(), weight.bfloat16(), labels)


def spread_out_case(vocab, *, log_z, mean_row=1.9, near_equal=0):
    """A quarter of the probability is in unlikely entries. The mean row's length is a multiple of the rows' spread.

    At the first three positions of each row, `near_equal` scattered entries hold 90% of the probability.
    """
    torch.manual_seed(0)
    weight, hidden = torch.randn(vocab, CHANNELS) * CHANNELS**-0.5, torch.randn(2, 8, CHANNELS) * 0.5
    labels, twins = torch.randint(vocab // 2, (2, 8)) * 2, torch.randperm(vocab // 2)[:near_equal] * 2 + 1
    direction = normalize(torch.randn(CHANNELS), dim=0)
    weight -= (weight @ direction)[:, None] * direction
    weight[twins] = weight[1] + 0.01 * weight[twins]

    def favour(states, rows, odds):
        target_logits = (states @ weight.T).logsumexp(-1) + math.log(odds)
        states += ((target_logits - (states * rows).sum(-1)) / rows.square().sum(-1))[..., None] * rows

    favour(hidden, weight[labels], 9 if near_equal else 3)
    if near_equal:
        favour(hidden[:, :3], weight[1], 9 / near_equal)
    hidden += ((log_z - (hidden @ weight.T).logsumexp(-1)) / mean_row - hidden @ direction)[..., None] * direction
    weight += mean_row * direction
    return Case(hidden.bfloat16().to(DEVICE), weight.bfloat16().to(DEVICE), labels.to(DEVICE))


def scored(case, backend, **options):
    """The log-probabilities, and the gradient of their sum."""
    case = case.leaves(frozen=True)
    options = {"shift": False, "eight_bit": True} | options
    logprobs = token_logprobs(
        case.hidden, case.weight, case.labels, bias=case.bias, backend=backend, **options
    ).logprobs
    return logprobs, *torch.autograd.grad(logprobs.sum(), case.hidden)


def scored_in_eight_bits(case, **transform):
    """Fails if the exact path ran in its place, or took over."""
    backend = Watched()
    results = scored(case, backend, **transform)
    assert backend.refined >= len(case.weight) / QuantizedForward.max_entries
    assert not backend.projected_exactly
    return results


def in_float64(case, **transform):
    exact = case.leaves(torch.float64, frozen=True)
    expected = reference_tokens(exact.hidden, exact.weight, exact.labels, bias=exact.bias, shift=False, **transform)
    return expected["logprobs"], *torch.autograd.grad(expected["logprobs"].sum(), exact.hidden)


def with_bfloat16_logits(case):
    eager = case.leaves(frozen=True)
    logits = (eager.hidden @ eager.weight.T).flatten(0, 1).float()
    logprobs = -cross_entropy(logits, case.labels.flatten(), reduction="none").view_as(case.labels)
    return logprobs, *torch.autograd.grad(logprobs.sum(), eager.hidden)


def errors(case, logprobs, gradient, **transform):
    return error_measures(logprobs, gradient, *in_float64(case, **transform), case.labels)


def assert_accurate(case, **transform):
    found = errors(case, *scored_in_eight_bits(case, **transform), **transform)
    assert found["token_rms"] < 2e-3
    assert found["grad_hidden"] < 4e-3
    assert found["grad_row_p99"] < 2e-2


def loss_of(case, backend, **options):
    if "ref_logps" not in options:
        options |= {"ref_hidden": case.hidden, "ref_weight": case.weight}
    options = {"shift": False, "backend": backend} | options
    return fused_rpo_loss(case.hidden, case.weight, case.labels, **options)


def test_every_error_is_below_that_of_bfloat16_logits():
    case = peaked_case()
    theirs = errors(case, *with_bfloat16_logits(case))
    for name, error in errors(case, *scored_in_eight_bits(case)).items():
        assert error < theirs[name] / 2, name


@pytest.mark.parametrize("log_z", [0, 16])
def test_scattered_near_equal_rows_are_no_worse_than_with_bfloat16_logits(monkeypatch, log_z):
    """Logits near 0 are so fine in bfloat16 that only the exact path can match them."""
    monkeypatch.setattr(QuantizedForward, "max_entries", 4096)
    backend, case = Watched(), spread_out_case(2500, log_z=log_z, near_equal=400)
    ours, theirs = errors(case, *scored(case, backend)), errors(case, *with_bfloat16_logits(case))
    assert all(ours[name] < theirs[name] for name in ours), (ours, theirs)
    assert backend.projected_exactly == (log_z == 0)


def test_the_summed_gradient_with_a_long_mean_row_and_logits_near_0(monkeypatch):
    monkeypatch.setattr(QuantizedForward, "max_entries", 2**15)
    case = spread_out_case(VOCAB, log_z=0)
    ours, theirs, exact = scored(case, Watched())[1], with_bfloat16_logits(case)[1], in_float64(case)[1]
    assert (ours - exact).sum((0, 1)).norm() < (theirs - exact).sum((0, 1)).norm()


@pytest.mark.parametrize(("mean_row", "softcap"), [(1.9, None), (20, 30.0)])
def test_the_gradient_has_no_bias_along_the_mean_row(monkeypatch, mean_row, softcap):
    monkeypatch.setattr(QuantizedForward, "max_entries", 2 * SLICE)
    case = spread_out_case(VOCAB, log_z=16, mean_row=mean_row)
    gradient, exact = scored_in_eight_bits(case, softcap=softcap)[1], in_float64(case, softcap=softcap)[1]
    along = normalize(case.weight.double().mean(0), dim=0)
    assert ((gradient - exact) @ along).mean().abs() < 1e-3 * exact.norm(dim=-1).mean()


def test_with_a_bias_and_every_transform():
    case = peaked_case()
    case.bias = torch.randn(VOCAB, device=DEVICE).bfloat16()
    case.bias[~torch.isin(torch.arange(VOCAB, device=DEVICE), case.labels) & (case.bias > 1)] = -math.inf
    assert_accurate(case, logit_scale=1.1, softcap=30.0, temperature=0.8)


def test_with_offsets_and_outlier_channels():
    case = peaked_case()
    case.hidden[..., 1] *= 64
    case.weight[:, 1] /= 64
    case.hidden[..., 2], case.weight[:, 2] = 100, -1
    assert_accurate(case)


def test_with_likely_entries_in_any_slice_and_very_unlikely_targets():
    case = peaked_case()
    order = torch.randperm(VOCAB, device=DEVICE)
    case.weight = case.weight[order]
    case.labels = order.argsort()[case.labels.clamp(min=0)].where(case.labels >= 0, -100)
    case.bias = torch.zeros(VOCAB, device=DEVICE)
    case.bias[case.labels[0, 5]] = -150
    assert_accurate(case)


def test_in_chunks_of_tokens(monkeypatch):
    monkeypatch.setattr(eight_bit, "TOKEN_CHUNK", 16)
    monkeypatch.setattr(eight_bit, "MAX_GRANULE", 16)
    assert_accurate(peaked_case([(1, 14, 13)]))


def test_with_strided_hidden_states_and_a_second_backward_pass():
    case = peaked_case(vocab=SLICE)
    expected = scored_in_eight_bits(case)
    hidden = case.hidden.transpose(0, 1).contiguous().requires_grad_()
    options = {"shift": False, "eight_bit": True, "backend": Watched()}
    logprobs = token_logprobs(hidden.transpose(0, 1), case.weight, case.labels, **options).logprobs
    for _ in range(2):
        (gradient,) = torch.autograd.grad(logprobs.sum(), hidden, retain_graph=True)
        torch.testing.assert_close((logprobs, gradient.transpose(0, 1)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_inside_activation_checkpointing(is_spoilt):
    """An attempt that fails at its very end has saved tensors too."""
    case = peaked_case(vocab=SLICE)
    if is_spoilt:
        outlier_entry(case)
    backend, case = Watched(), case.leaves(frozen=True)

    def loss(hidden):
        options = {"ref_logps": torch.zeros(2, device=DEVICE), "eight_bit": True}
        return loss_of(Case(hidden * 1, case.weight, case.labels), backend, **options).loss

    losses = loss(case.hidden), checkpoint(loss, case.hidden, use_reentrant=False)
    assert torch.equal(*(torch.autograd.grad(value, case.hidden)[0] for value in losses))
    assert backend.refined
    assert backend.projected_exactly == is_spoilt


def test_an_equal_reference_gives_rewards_of_exactly_0():
    backend, case = Watched(), peaked_case(vocab=SLICE + 50).leaves(frozen=True)
    out, exact = loss_of(case, backend, eight_bit=True), loss_of(case, backend)
    assert not torch.cat([out.chosen_rewards, out.rejected_rewards]).any()
    assert out.chosen_logps != exact.chosen_logps


def gradient_through(weight, case):
    """None if the exact path took over."""
    backend = Watched()
    gradient = scored(replace(case, weight=weight), backend)[1]
    return None if backend.projected_exactly else gradient


def kept(weight):
    return get_fp8_head(weight, Watched().architecture.eight_bit.tile.entries)


def kept_values(weight):
    return kept(weight).values.view(torch.uint8)


def optimizer_step(head, new):
    head.weight.grad = head.weight - new
    torch.optim.SGD(head.parameters(), lr=1, fused=True).step()


def free_and_refill(head, new):
    """As FSDP does. A GPU's allocator hands out the same address again."""
    head.weight.untyped_storage().resize_(0).resize_(new.nbytes)
    head.weight.data.copy_(new)


CHANGES = {
    "copy_": lambda head, new: head.weight.copy_(new),
    "optimizer step": optimizer_step,
    "write to .data": lambda head, new: head.weight.data.copy_(new),
    "load_state_dict": lambda head, new: head.load_state_dict({"weight": new}),
    "freed and refilled": free_and_refill,
    "new .data": lambda head, new: setattr(head.weight, "data", new.clone()),
}


def test_the_kept_head_follows_every_change(monkeypatch):
    monkeypatch.setattr(QuantizedForward, "max_entries", 2**15)
    case = spread_out_case(VOCAB, log_z=16, mean_row=0.5)
    weights = [case.weight, case.weight.clone()]
    weights[1][-1, 7] *= -1  # The sample that gives the mean row leaves out the last.
    expected = [(gradient_through(weight, case), kept_values(weight)) for weight in weights]
    assert not torch.equal(expected[0][1], expected[1][1])

    head = torch.nn.Linear(CHANNELS, VOCAB, False, DEVICE, torch.bfloat16).requires_grad_(False)
    head.weight.copy_(weights[0])[0, 7] += 0.25  # So the first change moves the mean row too.
    assert gradient_through(head.weight, case) is not None
    for turn, name in enumerate(CHANGES):
        CHANGES[name](head, weights[turn % 2])
        found = gradient_through(head.weight, case), kept_values(head.weight)
        torch.testing.assert_close(found, expected[turn % 2], rtol=0, atol=0, msg=name)


def test_the_head_is_kept_for_as_long_as_it_lives():
    case = peaked_case(vocab=SLICE)
    weight = case.weight.clone()
    gradient_through(weight.detach(), case)
    assert kept_values(weight).any()
    kept_values(weight).zero_()
    gradient_through(weight.data, case)
    assert not kept_values(weight).any()  # It was not made again.
    memory = weakref.ref(kept_values(weight).untyped_storage())
    assert memory() is not None
    del weight
    gc.collect()  # The interpreter leaves its arguments in a cycle.
    assert memory() is None


def test_a_block_that_does_not_fit_fp8_is_not_kept():
    """Or only the first call would notice."""
    case = spread_out_case(VOCAB, log_z=16)
    case.hidden[..., 3], case.weight[-1, 3] = 0, 200
    assert gradient_through(case.weight, case) is None
    assert (kept(case.weight).checksums == 0).nonzero().tolist() == [[len(kept(case.weight).checksums) - 1, 0]]


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_accurate(peaked_case())


def flat(case):
    case.hidden /= 16


def outlier_entry(case):
    case.weight[-1, 3] = -300


def overflow(case):
    case.hidden[0, 5, 7] = math.inf


def nan_in_the_head(case):
    case.weight[-1, 3] = math.nan


def favoured_duplicates(case, entries, positions, share):
    """Make `entries` one row, which gets this share of the probability at `positions`."""
    case.labels[torch.isin(case.labels, entries)] = 0
    hidden, row = case.hidden[:, positions].float(), case.weight[-1].float()
    target_logits = (hidden @ case.weight.float().T).logsumexp(-1) + math.log(share / (1 - share) / len(entries))
    direction = torch.cat([row[:1] * 0, row[1:]])
    hidden += ((target_logits - hidden @ row) / direction.square().sum())[..., None] * direction
    case.hidden[:, positions], case.weight[entries] = hidden.bfloat16(), row.bfloat16()


def test_with_reserved_tokens_that_are_likely_together():
    case = peaked_case()
    favoured_duplicates(case, torch.arange(VOCAB - 250, VOCAB, device=DEVICE), slice(5, 6), 0.9)
    ours, theirs = errors(case, *scored(case, Watched())), errors(case, *with_bfloat16_logits(case))
    assert all(ours[name] < theirs[name] for name in ours), (ours, theirs)


def test_scattered_duplicates_do_not_round_alike(monkeypatch):
    monkeypatch.setattr(QuantizedForward, "max_entries", 2 * SLICE)
    case = peaked_case(vocab=2 * VOCAB)
    entries = torch.randperm(len(case.weight) - 40, device=DEVICE)[:170] + 40
    favoured_duplicates(case, entries, slice(None), 0.4)
    assert errors(case, *scored_in_eight_bits(case))["grad_hidden"] < 1e-2


@pytest.mark.parametrize("spoil", [flat, outlier_entry, overflow, nan_in_the_head])
def test_the_exact_path_takes_over(spoil):
    backend, case = Watched(), peaked_case()
    spoil(case)
    results = scored(case, backend), scored(case, backend, eight_bit=False)
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert backend.refined == 2 if spoil is flat else backend.refined


@pytest.mark.parametrize("reason", ["default", "trainable", "float16", "small", "selected"])
def test_it_is_not_tried(reason):
    backend, case = Watched(least_products=1e18 * (reason == "small")), peaked_case()
    case = case.leaves(torch.float16 if reason == "float16" else torch.bfloat16, frozen=reason != "trainable")
    options = {} if reason == "default" else {"eight_bit": True}
    if reason == "selected":  # Its guard would make the host wait.
        case.labels, options["shift"] = select_tokens(case.labels, VOCAB, shift=False).to(DEVICE), True
    assert loss_of(case, backend, **options).loss.isfinite()
    assert not backend.refined


def test_gathered_rows_of_model_logprobs_take_the_path():
    case, backend = peaked_case(), Watched()
    expected = token_logprobs(case.hidden, case.weight, case.labels, shift=False, backend="torch").logprobs.flatten()
    hidden, targets = case.hidden.flatten(0, 1).requires_grad_(), case.labels.flatten()
    options = split_keywords({"labels": case.labels, "backend": backend, "eight_bit": True})[0].options
    logprobs = score_rows(hidden, case.weight, None, targets, options).logprobs
    logprobs.sum().backward()
    assert backend.refined and not backend.projected_exactly
    torch.testing.assert_close(logprobs, expected, atol=0.05, rtol=0)
    assert hidden.grad[targets >= 0].any() and not hidden.grad[targets < 0].any()
