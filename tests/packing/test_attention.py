"""Attention on a packed row equals attention under one dense mask. On a GPU these tests cover flash attention."""

import inspect
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rpo_kernels import torch_compat
from rpo_kernels.packing import Segments, Spans, attention, packed_attention, prefix_tree
from tests.reference import relative_error
from tests.runners import RUNNERS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# (prompt, response): short and long rows, short and long shared prompts, and a row that adds no token.
ROWS = [(150, 140), (2, 1), (150, 30), (2, 300), (9, 0), (9, 0), (150, 200), (9, 3)]


def make_tree():
    ids = np.concatenate([[prompt] * prompt + [1000 + row] * response for row, (prompt, response) in enumerate(ROWS)])
    prompts, lengths = np.array(ROWS)[:, 0], np.sum(ROWS, axis=1)
    starts = lengths.cumsum() - lengths
    positions = np.arange(len(ids)) - starts.repeat(lengths)
    tree = prefix_tree(ids, positions, Spans(starts, starts + prompts, starts + lengths))
    return tree, np.split(tree.places, starts[1:])


def segments_on(tree, device):
    return Segments.of(tree.key_index, tree.query_lengths, tree.key_lengths, torch.device(device))


def test_each_distinct_token_stands_once():
    assert len(make_tree()[0].origins) == 150 + 2 + 9 + sum(response for _, response in ROWS)


@pytest.fixture(params=["eager", "op", "op on a bucket", "kernels"])
def attend(request, monkeypatch):
    """Return `packed_attention`, or its registered op on torch's kernels or on Triton's."""
    if request.param == "eager":
        return packed_attention
    runner = RUNNERS.get("triton" if request.param == "kernels" else "torch") or pytest.skip("needs Triton")
    monkeypatch.setattr(attention, "choose_backend", lambda *_: runner.backend)
    if runner.is_interpreted:  # The interpreter's time goes by the tile.
        from rpo_kernels.backends.gpu.attention.launch import Tiling, Tilings

        monkeypatch.setattr(
            "rpo_kernels.backends.gpu.attention.TreeAttention._get_tilings",
            lambda *_: Tilings(Tiling(128, 64, 4, 2), Tiling(64, 128, 4, 2), Tiling(128, 64, 4, 2)),
        )

    def call_op(query, key, value, segments, window=None, scale=1.0, softcap=None, sinks=None):
        layout = list(segments if request.param == "op" else segments[:2])
        return torch.ops.rpo_kernels.packed_attention(query, key, value, sinks, layout, scale, window, softcap)[0]

    return call_op


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("window", "key_heads", "head_size", "softcap", "has_sinks"),
    [(None, 2, 64, None, False), (None, 1, 128, 2.0, False), (1, 1, 16, None, False), (140, 1, 40, None, True)],
)
def test_segments_attend_as_a_dense_mask_does(window, key_heads, head_size, softcap, has_sinks, dtype, attend):
    tree, rows = make_tree()
    length = len(tree.origins)
    visible = torch.eye(length, dtype=torch.bool)
    for indices in rows:
        causal = torch.ones(len(indices), len(indices), dtype=torch.bool).tril()
        visible[indices[:, None], indices] = causal.triu(1 - window) if window else causal
    torch.manual_seed(0)
    parts = [torch.randn(length, heads, head_size).to(dtype) for heads in (2, key_heads, key_heads)]
    parts += [torch.tensor([3.0, -1.0], dtype=dtype)] * has_sinks
    upstream = torch.randn(length, 2, head_size).to(dtype)

    def compute_results(function, leaves):
        output = function(*(leaf.requires_grad_() for leaf in leaves))
        gradients = [each.flatten().cpu() for each in torch.autograd.grad(output, leaves, upstream.to(output))]
        # A sink's gradient is a sum with much cancellation, so only float32 resolves it by itself.
        return output.cpu(), torch.cat(gradients), *(gradients[3:] if dtype == torch.float32 else ())

    def attend_dense(query, key, value, sinks=None):
        query, key, value = (part.expand(-1, 2, -1).transpose(0, 1) for part in (query, key, value))
        scores = 0.2 * query @ key.mT
        powers = (softcap * torch.tanh(scores / softcap) if softcap else scores).exp() * visible
        totals = powers.sum(-1, keepdim=True) + (sinks.exp()[:, None, None] if has_sinks else 0)
        return (powers / totals @ value).transpose(0, 1)

    def attend_packed(query, key, value, sinks=None):
        return attend(
            query, key, value, segments_on(tree, DEVICE), window=window, scale=0.2, softcap=softcap, sinks=sinks
        )

    expected = compute_results(attend_dense, [part.double() for part in parts])
    actual = compute_results(attend_packed, [part.to(DEVICE) for part in parts])
    for value, expected_value in zip(actual, expected, strict=True):
        assert relative_error(value, expected_value) < (1e-5 if dtype == torch.float32 else 2**-7)


def test_a_token_that_many_rows_share_gets_all_their_gradients(attend):
    """Each of 1,024 rows adds a half, and a running sum in bfloat16 would stop at 128."""
    rows = 1024
    key_index = np.stack([np.zeros(rows, np.int64), np.arange(1, rows + 1)], 1).ravel()
    segments = Segments.of(key_index, np.array([2] + [1] * (rows - 1)), np.full(rows, 2), torch.device(DEVICE))
    query, key, value = torch.zeros(3, rows + 1, 1, 16, dtype=torch.bfloat16, device=DEVICE)
    value = value.clone().requires_grad_()
    attend(query, key, value, segments)[1:].sum().backward()
    assert value.grad[0].eq(rows / 2).all()


def test_the_op_is_registered_correctly():
    tree, _ = make_tree()
    shapes = [*((len(tree.origins), heads, 16) for heads in (2, 1, 1)), (2,)]
    parts = [torch.randn(shape, device=DEVICE).bfloat16().requires_grad_() for shape in shapes]
    arguments = (*parts, list(segments_on(tree, DEVICE)), 0.25, 70, None)
    assert set(torch.library.opcheck(torch.ops.rpo_kernels.packed_attention, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("window", "expected"), [(None, None), (10**6, None), (70, 69)])
def test_flash_attention_gets_a_window_only_where_one_has_an_effect(window, expected, monkeypatch):
    monkeypatch.setattr(attention, "_supports_flash", lambda *_: True)
    tree, _ = make_tree()
    parts = [torch.empty(len(tree.origins), 2, 16, device="meta", dtype=torch.bfloat16) for _ in range(3)]
    with mock.patch.object(torch.ops.aten, "_flash_attention_forward") as flash:
        packed_attention(*parts, segments_on(tree, "meta"), window=window)
    assert flash.default.call_args.kwargs.get("window_size_left") == expected


def test_flash_attention_4_gets_a_window_where_its_backward_pass_takes_one(monkeypatch):
    from torch.nn.attention import _fa4

    monkeypatch.setattr(attention, "current_flash_attention_impl", lambda: "FA4")
    monkeypatch.setattr(torch.backends.cuda, "SDPAParams", lambda *_: None)
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda _: True)
    tensor = mock.MagicMock(is_cuda=True, shape=(8, 2, 16))
    takes_window = "window_size_left" in inspect.signature(_fa4._fa4_run_backward).parameters
    assert (
        attention._supports_flash(
            tensor, tensor, tensor, None, segments_on(make_tree()[0], "cpu"), attention._Options(1.0, 70, None)
        )
        == takes_window
    )


def test_a_kernel_that_the_user_switched_off_stays_off():
    cuda = torch.backends.cuda
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]), attention._disable_cudnn():
        assert cuda.math_sdp_enabled()
        assert not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())


def test_flash_attentions_backward_op_returns_a_gradient_for_each_operand():
    tree, _ = make_tree()
    parts = [torch.empty(len(tree.origins), 2, 16, device="meta", dtype=torch.bfloat16) for _ in range(3)]
    operands = attention._build_flash_operands(*parts, segments_on(tree, "meta"), attention._Options(1.0, 70, None))
    output, logsumexp = torch_compat.run_varlen_flash(*operands, 0.0)
    gradients = torch_compat.run_varlen_flash_backward(output, output, logsumexp, *operands)
    assert [gradient.shape for gradient in gradients] == [part.shape for part in operands[0][:3]]
