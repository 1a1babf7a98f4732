"""`token_logprobs` against float64, on every backend: shapes, layouts and options."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rpo_kernels import token_logprobs
from rpo_kernels.head.plan import MIN_WORKSPACE_BYTES, TOKEN_CHUNK
from rpo_kernels.logprobs import STATS

from .reference import Case, make_case, relative_error

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
both_heads = pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])

LAYOUTS = {
    "dense": lambda x: x,
    "sliced": lambda x: torch.cat([x, x], -2)[..., : x.shape[-2], :],
    "wide rows": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda x: x.mT.contiguous().mT,
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@both_heads
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("workspace_bytes", [MIN_WORKSPACE_BYTES, 2**28])
def test_all_options_together(runner, dtype, frozen, workspace_bytes):
    case = runner.case(4, 50, 48, 2100, dtype=dtype, bias=True)
    options = {"logit_scale": 1.5, "softcap": 6.0, "temperature": 0.7, "stats": STATS}
    runner.compare(case, frozen=frozen, workspace_bytes=workspace_bytes, **options)


@both_heads
@pytest.mark.parametrize(
    ("length", "channels", "vocab"),
    [(9, 16, 50257), (40, 48, 7), (40, 100, 700), (40, 1, 700), (2, 48, 700), (5, 8, 1)],
)
def test_awkward_shapes(runner, frozen, length, channels, vocab, pytestconfig):
    if runner.is_interpreted and vocab > 10**4 and not pytestconfig.getoption("slow"):
        pytest.skip("this size takes the interpreter half a minute, so it needs --slow")
    # With H = 1 or one token a gradient has few terms, so only float32 leaves its error no room for luck.
    runner.compare(runner.case(1, length, channels, vocab, dtype=torch.float32, masked=0), frozen=frozen, stats=STATS)
    if channels > 1 and length > 2:
        runner.compare(runner.case(1, length, channels, vocab, masked=0), frozen=frozen)


@both_heads
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_and_int32_labels(runner, frozen, layout):
    case = runner.case()
    runner.compare(Case(LAYOUTS[layout](case.hidden), LAYOUTS[layout](case.weight), case.labels.int()), frozen=frozen)


@both_heads
def test_signed_upstream_gradient_that_starts_with_zero(runner, frozen):
    case = runner.case(masked=0)
    upstream = torch.linspace(-3, 2, case.labels.numel()).view(case.labels.shape)
    upstream[:, :2] = 0
    runner.compare(case, frozen=frozen, upstream=upstream)


@pytest.mark.parametrize("trains", ["weight", "bias", "hidden bias", "weight bias"])
def test_any_subset_of_inputs_can_train(runner, trains):
    case = runner.case(4, 50, 48, 2100, bias=True)
    _, exact = runner.compare(case)
    for name in trains.split():
        getattr(case, name).requires_grad_()
    upstream = torch.randn(case.labels.shape, generator=torch.Generator().manual_seed(1)).to(runner.device)
    runner.logprobs(case, workspace_bytes=MIN_WORKSPACE_BYTES).logprobs.backward(upstream)
    for name in trains.split():
        assert relative_error(getattr(case, name).grad, getattr(exact, name).grad) < 4e-3


@given(data=st.data())
def test_random_shapes_masks_strides_and_options(runner, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    # On a GPU each H and each set of options is a compilation, so the free sizes are the others.
    shape = [data.draw(st.integers(1, 3)), data.draw(st.integers(1, 90)), draw(24, 70), data.draw(st.integers(2, 1500))]
    case = runner.case(*shape, dtype=torch.float32, bias=draw(False, True), masked=draw(0, 0.3, 0.9, 1))
    ignore_index = draw(-100, -1, 0)
    labels = case.labels.masked_fill(case.labels == -100, ignore_index)
    runner.compare(
        Case(LAYOUTS[draw(*LAYOUTS)](case.hidden), LAYOUTS[draw(*LAYOUTS)](case.weight), labels, case.bias),
        frozen=draw(False, True),
        workspace_bytes=draw(MIN_WORKSPACE_BYTES, 2**19, 2**28),
        stats=draw((), STATS),
        shift=draw(True, False),
        ignore_index=ignore_index,
        logit_scale=draw(1, 0.3),
        softcap=draw(None, 4, 1000.0),
        temperature=draw(1.0, 2, np.float32(0.5)),
    )


@pytest.mark.parametrize("shape", [(96,), (2, 2, 24)])
def test_any_number_of_leading_axes(runner, shape):
    case = runner.case()
    runner.compare(Case(LAYOUTS["sliced"](case.hidden.view(*shape, -1)), case.weight, case.labels.view(shape)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_results_have_the_same_bits_under_every_plan(runner, dtype):
    case = runner.case(4, 50, 48, 2100, dtype=dtype)
    expected = runner.logprobs(case).logprobs
    for frozen in (False, True):
        result = runner.logprobs(case.leaves(frozen=frozen), workspace_bytes=MIN_WORKSPACE_BYTES)
        assert torch.equal(result.logprobs, expected)
    assert torch.equal(runner.logprobs(case.leaves(), stats=STATS).logprobs, expected)


def test_gradients_repeat_bit_for_bit(runner):
    first, second = (runner.compare(runner.case(4, 80, bias=True))[0].gradients() for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@both_heads
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_float64_gradcheck(frozen, softcap):
    case = make_case(2, 4, 3, 11, dtype=torch.float64, bias=True).leaves(frozen=frozen)

    def logprobs(hidden, weight, bias):
        options = {"logit_scale": 0.8, "softcap": softcap, "temperature": 1.3, "backend": "torch"}
        return token_logprobs(hidden, weight, case.labels, bias=bias, **options).logprobs

    assert torch.autograd.gradcheck(logprobs, (case.hidden, case.weight, case.bias))


@both_heads
def test_more_than_65535_tokens(runner, frozen):
    # The interpreter has no limit on a grid, so there a second chunk of tokens is all that can be shown.
    length = TOKEN_CHUNK // 2 + 60 if runner.is_interpreted else 33000
    fused, exact = runner.compare(runner.case(2, length, 16, 20, masked=0), frozen=frozen)
    assert relative_error(fused.hidden.grad[-1, -50:], exact.hidden.grad[-1, -50:]) < 4e-3


@both_heads
def test_offsets_past_2_to_the_31(runner, frozen):
    """The rows lie far apart in memory that is reserved and otherwise never touched."""
    case = runner.case(1, 40, 48, 300, masked=0)
    memory = case.weight.new_empty(301 * 2**23)
    weight = memory.as_strided((300, 48), (2**23, 1)).copy_(case.weight)
    hidden = memory.as_strided((1, 40, 48), (0, 7 * 2**23, 1), 64).copy_(case.hidden)
    runner.compare(Case(hidden, weight, case.labels), frozen=frozen)
