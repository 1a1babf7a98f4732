"""The loss kernel that the Triton backend writes from `Objective`."""

import itertools
import math
from dataclasses import dataclass

import pytest
import torch
from torch.nn.functional import logsigmoid

from rpo_kernels.loss_types import LOSS_TYPES
from rpo_kernels.objective import SFT_REDUCTIONS, Objective

from ..runners import RUNNERS

pytestmark = pytest.mark.skipif("triton" not in RUNNERS, reason="needs Triton")

LOSSES = {
    "logistic": lambda x, y, beta: -logsigmoid(beta * x) * torch.sigmoid(y) + (1 - x.exp().log1p()) / y.exp(),
    "centred": lambda x, y, beta: (x - y.mean()).square().clamp(min=0.5).log() / beta,
    "sorted": lambda x, y, beta: x.sort().values * y,
    "first pair": lambda x, y, beta: x * y[0],
    "unbiased": lambda x, y, beta: x * y / (len(x) - 1),
    "branching": lambda x, y, beta: x * y if beta < 1 else x + y,
    "number": lambda x, y, beta: x * y * math.log(beta),
}


@dataclass(frozen=True)
class NewLoss:
    name: str
    beta: float
    uses_reference = True

    def __call__(self, logps, counts, ref_logps):
        return (LOSSES[self.name](*((logps - ref_logps) / counts.clamp(min=1)).chunk(2), self.beta).mean(),)


def kernels_that_match_torch(monkeypatch, formula, pairs):
    """Compares values and gradients with float64. Returns the kernels that were launched."""
    runner, launched = RUNNERS["triton"], []
    launch = type(runner.backend).launch

    def watched(kernel, programs, **arguments):
        launched.append(kernel)
        launch(runner.backend, kernel, programs, **arguments)

    monkeypatch.setitem(vars(runner.backend), "launch", watched)
    generator = torch.Generator().manual_seed(pairs)
    logps, ref_logps = (torch.randn(2, 2 * pairs, generator=generator) * 3 - 20).to(runner.device)
    counts, exact = torch.arange(2 * pairs, device=runner.device), logps.double().requires_grad_()
    references = [ref_logps] if formula.uses_reference else []
    found = runner.backend.evaluate(formula, logps.requires_grad_(), counts, *references)
    expected = formula(exact, counts, *(reference.double() for reference in references))
    torch.testing.assert_close(
        (*found, *torch.autograd.grad(found[0] * 3, logps)),
        (*expected, *torch.autograd.grad(expected[0] * 3, exact)),
        check_dtype=False,
        rtol=1e-5,
        atol=1e-6,
    )
    return launched


@pytest.mark.parametrize(("loss_type", "sft_reduction"), list(zip(LOSS_TYPES, itertools.cycle(SFT_REDUCTIONS))))
def test_each_recipe_is_one_launch_of_one_kernel(monkeypatch, loss_type, sft_reduction):
    launched = []
    for pairs, beta, eta in [(1, 0.3, 0), (5, 2, 0.4), (256, 0.1, 0.005)]:
        smoothing, gamma = (beta / 5 * (name in LOSS_TYPES[loss_type].options) for name in ("label_smoothing", "gamma"))
        objective = Objective.of(beta, eta, sft_reduction, loss_type, smoothing, gamma)
        launched += kernels_that_match_torch(monkeypatch, objective, pairs)
    assert len(launched) == (0 if loss_type.startswith("aot") else 3)  # Sorting runs in torch.
    assert all(kernel is launched[0] for kernel in launched)


@pytest.mark.parametrize("name", LOSSES)
def test_a_new_loss_is_fused_or_else_runs_in_torch(monkeypatch, name):
    for beta in (0.3, 2.0):
        launched = kernels_that_match_torch(monkeypatch, NewLoss(name, beta), 7)
        assert len(launched) == (name in ("logistic", "centred"))


def test_more_pairs_than_a_program_holds_run_in_torch(monkeypatch):
    assert not kernels_that_match_torch(monkeypatch, Objective.of(0.1, 0.1, "sum", "sigmoid", 0.0, None), 257)
