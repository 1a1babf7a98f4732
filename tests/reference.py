"""The one unfused float64 reference, and the inputs and comparisons that tests share."""

import math
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import logsigmoid

# Relative error in norm of a gradient. The 16-bit dtypes round three times: E, a factor and the result.
GRADIENT_ERROR = {torch.bfloat16: 4e-3, torch.float16: 6e-4, torch.float32: 2e-5, torch.float64: 1e-12}


def full_logits(hidden, weight, bias=None, logit_scale=1.0, softcap=None, temperature=1.0):
    logits = hidden.double() @ weight.double().T
    if bias is not None:
        logits = logits + bias.double()
    logits = logits * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return logits / temperature


def reference_tokens(hidden, weight, labels, *, shift=True, ignore_index=-100, **transform):
    """Every field of `TokenLogprobs`, by name."""
    scored = labels != ignore_index
    if shift:
        hidden = hidden.roll(1, -2)
        scored[..., :1] = False
    logits = full_logits(hidden[scored], weight, **transform)
    targets = labels[scored].long()[:, None]
    # log_softmax loses a confident token's gradient even in float64, so measure from the target.
    others = (logits - logits.gather(1, targets)).scatter(1, targets, -1e300)
    log_probs = logits.log_softmax(-1)
    values = {
        "logprobs": logsigmoid(-others.logsumexp(-1)),
        "entropy": -(log_probs.exp() * log_probs.clamp(min=-1e300)).sum(-1),
        "mean_logits": logits.mean(-1),
        "is_top1": others.amax(-1) < 0,
        "log_sum_sq_probs": (2 * log_probs).logsumexp(-1),
    }
    return {name: value.new_zeros(labels.shape).masked_scatter(scored, value) for name, value in values.items()}


def reference_rewards(logps, ref_logps, counts, beta=0.1, loss_type="sigmoid", **_):
    if loss_type in ("simpo", "orpo"):
        return beta * logps / counts.clamp(min=1)
    return beta * (logps if loss_type == "cpo" else logps - ref_logps)


def reference_loss(
    logps,
    ref_logps,
    counts,
    beta=0.1,
    eta=0.005,
    sft_reduction="sum",
    loss_type="sigmoid",
    label_smoothing=0.0,
    gamma=0.5,
):
    """The preference term and the SFT term, as the papers write them."""
    pairs, lengths, flipped = len(logps) // 2, counts.clamp(min=1), label_smoothing
    rewards = reference_rewards(logps, ref_logps, counts, beta, loss_type)
    (chosen, rejected), (chosen_lengths, rejected_lengths) = rewards.chunk(2), lengths.chunk(2)
    margin = chosen - rejected - (gamma if loss_type == "simpo" else 0)

    def sigmoid(x):
        return logsigmoid(x).exp()  # whose gradient does not round to 0

    def odds_ratio():
        means = (logps / lengths).clamp(max=-1e-30)
        chosen_odds, rejected_odds = (means - torch.log(-torch.expm1(means))).chunk(2)
        return -beta * logsigmoid(chosen_odds - rejected_odds)

    def unbiased_dpo():
        odds = margin.new_tensor(flipped / (1 - flipped))
        log_probability = torch.logaddexp(logsigmoid(margin), odds.log() + logsigmoid(-margin))
        return -(1 + odds.sqrt()) / (1 - odds.sqrt()) * log_probability

    def compare_quantiles(upper, lower):
        difference = upper.sort(stable=True).values - lower.sort(stable=True).values
        return -(1 - flipped) * logsigmoid(difference) - flipped * logsigmoid(-difference)

    preference = {
        **dict.fromkeys(
            ("sigmoid", "simpo", "cpo"), lambda: -(1 - flipped) * logsigmoid(margin) - flipped * logsigmoid(-margin)
        ),
        "robust": lambda: (-(1 - flipped) * logsigmoid(margin) + flipped * logsigmoid(-margin)) / (1 - 2 * flipped),
        "hinge": lambda: (1 - margin).clamp(min=0),
        "ipo": lambda: ((chosen / chosen_lengths - rejected / rejected_lengths) / beta - 1 / (2 * beta)) ** 2,
        "apo_zero": lambda: sigmoid(-chosen) + sigmoid(rejected),
        "apo_down": lambda: sigmoid(chosen) + sigmoid(-margin),
        "sppo_hard": lambda: ((chosen - 1 / 2) / beta) ** 2 + ((rejected + 1 / 2) / beta) ** 2,
        "nca_pair": lambda: -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2,
        "orpo": odds_ratio,
        "bco_pair": lambda: -logsigmoid(chosen) - logsigmoid(-rejected),
        "sigmoid_norm": lambda: -logsigmoid(chosen / chosen_lengths - rejected / rejected_lengths),
        "exo_pair": lambda: sum(
            sigmoid(x) * (logsigmoid(x) - math.log(label)) for x, label in ((margin, 1 - flipped), (-margin, flipped))
        ),
        "udpo": unbiased_dpo,
        "discopop": lambda: -logsigmoid(margin) * sigmoid(-margin / 0.05) + (logsigmoid(margin / 0.05) - margin).exp(),
        "aot": lambda: compare_quantiles(*(beta * (each[:pairs] - each[pairs:]) for each in (logps, ref_logps))),
        "aot_unpaired": lambda: compare_quantiles(chosen, rejected),
        "sft": lambda: -pairs * logps[:pairs].sum() / counts[:pairs].sum().clamp(min=1),
    }[loss_type]().sum()
    sft = {
        "sum": -beta * logps[:pairs].sum() / pairs,
        "mean": -(logps[:pairs] / lengths[:pairs]).sum() / pairs,
        "token_mean": -logps[:pairs].sum() / counts[:pairs].sum().clamp(min=1),
    }[sft_reduction]
    return preference / pairs, eta * sft


def relative_error(actual, expected):
    expected = expected.double()
    return ((actual.double() - expected).norm() / expected.norm().clamp(min=1e-300)).item()


@dataclass
class Case:
    hidden: torch.Tensor
    weight: torch.Tensor
    labels: torch.Tensor
    bias: torch.Tensor | None = None

    def leaves(self, dtype=None, frozen=False):
        """The same values and strides as fresh leaves."""

        def leaf(tensor, trains):
            return None if tensor is None else tensor.detach().to(dtype or tensor.dtype).requires_grad_(trains)

        return replace(
            self, hidden=leaf(self.hidden, True), weight=leaf(self.weight, not frozen), bias=leaf(self.bias, not frozen)
        )

    def gradients(self):
        parts = {"hidden": self.hidden, "weight": self.weight, "bias": self.bias}
        return {name: part.grad for name, part in parts.items() if part is not None and part.requires_grad}


def make_case(rows=4, length=24, channels=48, vocab=700, *, dtype, device="cpu", bias=False, masked=0.25, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(vocab, (rows, length), generator=generator)
    labels[torch.rand(rows, length, generator=generator) < masked] = -100
    return Case(
        torch.randn(rows, length, channels, generator=generator).to(device, dtype),
        (torch.randn(vocab, channels, generator=generator) * 2 / channels**0.5).to(device, dtype),
        labels.to(device),
        torch.randn(vocab, generator=generator).to(device, dtype) if bias else None,
    )
