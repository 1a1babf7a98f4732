"""Each named loss at its extremes, without a reference, and compiled. `test_loss.py` has the ordinary cases."""

import itertools
import math

import pytest
import torch

from rpo_kernels import fused_rpo_loss, loss, rpo_loss, select_tokens
from rpo_kernels.loss_types import LOSS_TYPES
from rpo_kernels.objective import Objective

from .reference import Case, make_case, reference_loss, reference_tokens
from .runners import RUNNERS, assert_gradients_match

REFERENCE_FREE = ("simpo", "cpo", "orpo")
EXTREME_LOGPS = (0.0, -1e-35, -1e-20, -1e-9, -1e-4, -0.29, -0.31, -3.0, -90.0, -150.0, -1e4, -1e8)

each_loss = pytest.mark.parametrize("loss_type", LOSS_TYPES)
in_torch_and_in_the_kernel = pytest.mark.parametrize(
    "runner", [name for name in ("torch", "triton") if name in RUNNERS], indirect=True
)


def list_smoothings(loss_type):
    if "label_smoothing" not in LOSS_TYPES[loss_type].options:
        return [0.0]
    return [0.1] if loss_type == "exo_pair" else [0.0, 0.1]


def extreme_pairs(device="cpu"):
    """Every pairing of the values above, as log-probabilities, those of a reference and token counts."""
    logps = torch.tensor(list(itertools.product(EXTREME_LOGPS, repeat=2)), device=device).T.flatten()
    return logps.requires_grad_(), torch.full_like(logps, -64.0), torch.where(logps == 0, 0, 3)


def assert_matches_float64(found, logps, ref_logps, counts, **recipe):
    exact = logps.detach().double().requires_grad_()
    expected = sum(reference_loss(exact, ref_logps.double(), counts, **recipe))
    gradients = (torch.autograd.grad(value * 65536, leaf)[0] for value, leaf in ((found, logps), (expected, exact)))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0, check_dtype=False)
    # A usual gradient is about 100 here. In some losses two such terms cancel, and in the others a tiny one is exact.
    can_cancel = recipe.get("label_smoothing") or recipe["loss_type"] in ("ipo", "apo_down", "nca_pair", "discopop")
    torch.testing.assert_close(*gradients, rtol=2e-5, atol=1e-3 if can_cancel else 1e-20, check_dtype=False)


@each_loss
@in_torch_and_in_the_kernel
def test_extreme_margins_empty_responses_and_certain_ones(runner, loss_type):
    logps, ref_logps, counts = extreme_pairs(runner.device)
    for smoothing in list_smoothings(loss_type):
        objective = Objective.of(0.5, 0.0, "sum", loss_type, smoothing, None)
        found, *_ = runner.backend.evaluate(objective, logps, counts, *[ref_logps] * objective.uses_reference)
        recipe = {"beta": 0.5, "eta": 0.0, "loss_type": loss_type, "label_smoothing": smoothing}
        assert_matches_float64(found, logps, ref_logps, counts, **recipe)


@each_loss
@in_torch_and_in_the_kernel
def test_a_nan_in_either_response_reaches_the_preference_loss(runner, loss_type):
    objective = Objective.of(0.5, 0.0, "sum", loss_type, list_smoothings(loss_type)[0], None)
    ones = torch.ones(2, device=runner.device)
    for logps in ones.new_tensor([[math.nan, -1], [-1, math.nan]])[: 1 if loss_type == "sft" else 2]:
        assert runner.backend.evaluate(objective, logps, ones, *[-ones] * objective.uses_reference)[1].isnan()


def test_a_banned_rejected_response_costs_nothing():
    assert rpo_loss(torch.tensor([-1, -math.inf]), -torch.ones(2), torch.ones(2), eta=0).loss == 0


def test_orpo_keeps_the_digits_of_float64():
    logps = -torch.logspace(-25, 2, 400, dtype=torch.float64).requires_grad_()
    logps, counts = torch.cat([logps, logps * 0.7]), torch.ones(800)
    found = rpo_loss(logps, None, counts, eta=0, loss_type="orpo").loss
    expected, _ = reference_loss(logps, None, counts, loss_type="orpo")
    torch.testing.assert_close(
        *((value, *torch.autograd.grad(value, logps)) for value in (found, expected)), rtol=1e-12, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_orpo_on_responses_that_the_model_is_sure_of(runner, dtype):
    """The loss's gradient is about 1e9 or 1e20 here, and the head's is as small. Their product is ordinary."""
    labels = torch.tensor([[0], [1], [2], [3]], device=runner.device)
    hidden = torch.tensor([24.0, 22.0, 23.0, 48.0]).diag()[:, None].to(runner.device, dtype)
    case = Case(hidden, torch.eye(8, 4).to(hidden), labels)
    fused, exact = case.leaves(), case.leaves(torch.float64)
    options = {"loss_type": "orpo", "eta": 1.0, "sft_reduction": "mean"}
    found = fused_rpo_loss(fused.hidden, fused.weight, labels, shift=False, backend=runner.backend, **options).loss
    logps = reference_tokens(exact.hidden, exact.weight, labels, shift=False)["logprobs"].sum(1)
    expected = sum(reference_loss(logps, None, torch.ones_like(logps), **options))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0, check_dtype=False)
    (found + expected).backward()
    # With a token for each row, the three roundings of `GRADIENT_ERROR` do not average out.
    assert_gradients_match(fused, exact, 1.5 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("loss_type", REFERENCE_FREE)
def test_a_reference_free_loss_scores_no_reference(monkeypatch, loss_type):
    case, scored, score = make_case(dtype=torch.float32), [], loss.score
    monkeypatch.setattr(loss, "score", lambda model, *others: scored.append(model.hidden) or score(model, *others))
    references = [{}, {"ref_logps": torch.randn(4)}, {"ref_hidden": -case.hidden, "ref_weight": case.weight}]
    outs = [fused_rpo_loss(case.hidden, case.weight, case.labels, loss_type=loss_type, **given) for given in references]
    assert [hidden is case.hidden for hidden in scored] == [True] * 3
    logps, counts = torch.cat([outs[0].chosen_logps, outs[0].rejected_logps]), (case.labels[:, 1:] != -100).sum(1)
    outs += [
        rpo_loss(logps, token_counts=counts, loss_type=loss_type),
        rpo_loss(logps, -logps, counts, loss_type=loss_type),
    ]
    torch.testing.assert_close(outs[1:], outs[:1] * 4)


def test_the_loss_on_sums_names_what_it_lacks():
    with pytest.raises(ValueError, match="give ref_logps: loss_type 'apo_zero'"):
        rpo_loss(-torch.ones(2), None, torch.ones(2), loss_type="apo_zero")
    with pytest.raises(TypeError, match="give token_counts"):
        rpo_loss(-torch.ones(2), torch.ones(2), loss_type="simpo")


def test_every_loss_compiles_into_one_graph():
    case = make_case(dtype=torch.float32).leaves()
    case.labels[3] = -100
    recipes = [{"loss_type": name, "label_smoothing": list_smoothings(name)[-1]} for name in LOSS_TYPES]

    def losses(hidden, weight, tokens, ref_logps):
        out = fused_rpo_loss(hidden, weight, tokens, loss_type="orpo")
        logps = hidden[:, 0, 0] - 5
        return [out.loss] + [rpo_loss(logps, ref_logps, tokens.counts, **recipe).loss for recipe in recipes]

    inputs = (case.hidden, case.weight, select_tokens(case.labels, 700), -torch.ones(4))
    results = [function(*inputs) for function in (losses, torch.compile(losses, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*((found, torch.autograd.grad(sum(found), inputs[:2])) for found in results))
