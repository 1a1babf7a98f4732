"""`fused_rpo_loss`: the objective on top of the fused log-probabilities."""

from __future__ import annotations

from torch import Tensor

from .backends import Backend, choose_backend
from .checks import check_type, operand_dtype
from .head import eight_bit as eight_bit_path
from .head.calls import Labels, score
from .head.gradients import Operands
from .head.options import HeadOptions
from .head.plan import DEFAULT_WORKSPACE_BYTES
from .head.selection import ScoredTokens
from .loss_types import DISCOPOP_TAU
from .objective import Objective, PairLoss, RPOOutput, check_pair_count, check_ref_logps
from .torch_compat import disable_partial_tracing, is_traced


@disable_partial_tracing
def fused_rpo_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor | ScoredTokens,
    *,
    ref_hidden: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_logps: Tensor | None = None,
    beta: float = 0.1,
    eta: float | None = None,
    sft_reduction: str | None = None,
    loss_type: str | PairLoss = "sigmoid",
    label_smoothing: float = 0.0,
    gamma: float | None = None,
    discopop_tau: float = DISCOPOP_TAU,
    bias: Tensor | None = None,
    ref_bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    shift: bool = True,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    backend: str | Backend = "auto",
    eight_bit: bool | None = False,
) -> RPOOutput:
    """DPO plus an SFT term on the chosen responses, from hidden states, without building the logits.

    Arguments that are not listed here are those of `token_logprobs`, and apply to both models.

    Args:
        hidden: [2B, T, H], the B chosen rows and then the B rejected rows.
        weight: [V, H]
        labels: [2B, T] aligned with the input ids, with `ignore_index` on prompts and padding. Or the result
            of `select_tokens`.
        ref_hidden: the reference model's hidden states, with its `ref_weight` and any `ref_bias`.
            The reference gets no gradient.
        ref_logps: instead of those, [2B] each response's summed log-probability under the reference.
        beta: scales the log-ratios into rewards. For "orpo" it also weighs the odds-ratio term.
        eta: weighs the SFT term. The default is 0.005, but 0 for "simpo" and 1 for "cpo" and "orpo".
        sft_reduction: "sum" is `eta * beta` times the mean over pairs of -logp. "mean" is `eta` times the
            mean over pairs of -logp per token. "token_mean" is `eta` times the mean over all chosen tokens.
            The default is "sum", but "token_mean" for a reference-free loss.
        loss_type: a name in `loss_types.LOSS_TYPES`, or a function from the chosen and the rejected log-ratios,
            [B] each, to the pairs' losses, [B]. "simpo", "cpo" and "orpo" are reference-free, and read no reference.
        label_smoothing: the share of flipped preferences that is assumed, for the loss types that read it.
        gamma: the margin of rewards that "simpo" aims for. The default is 0.5.
        discopop_tau: the temperature of the gate in "discopop".
        cu_seqlens: [2B + 1] offsets of the sequences in packed input, [T, H] or [1, T, H].
    """
    objective = Objective.of(beta, eta, sft_reduction, loss_type, label_smoothing, gamma, discopop_tau)
    options = HeadOptions(temperature, (), workspace_bytes, backend, logit_scale, softcap)
    models, given = [Operands(hidden, weight, bias)], Labels(labels, cu_seqlens, shift, ignore_index)
    given.check()
    given.check_model(models[0])
    if eight_bit is not None:
        check_type("eight_bit", eight_bit, bool)
    responses = _count_responses(labels, cu_seqlens)
    if not objective.uses_reference:
        ref_logps = None
    elif ref_logps is not None:
        if ref_hidden is not None or ref_weight is not None or ref_bias is not None:
            raise ValueError("give one reference: either ref_logps, or ref_hidden and ref_weight, not both")
        check_ref_logps(ref_logps, responses, hidden.device)
    elif ref_hidden is None or ref_weight is None:
        raise ValueError("give a reference: either ref_hidden and ref_weight together, or ref_logps")
    else:
        reference = Operands(ref_hidden, ref_weight, ref_bias)
        given.check_model(reference, prefix="ref_")
        models.insert(0, reference.detached())  # It goes first, because the policy holds on to the workspace.

    tokens = given.select(min([model.weight.shape[0] for model in models]))
    selection = tokens.by_sequence()
    sums = eight_bit_path.try_logprobs(models, selection, options) if eight_bit and given.may_wait() else None
    sums = sums or [score(model, selection, options).logprobs for model in models]
    logps, references = sums[-1], sums[:-1] if ref_logps is None else [ref_logps]
    inputs = (logps, tokens.counts, *[reference.to(logps.dtype) for reference in references])
    if is_traced(logps):
        return objective(*inputs)
    return RPOOutput(*choose_backend(backend, hidden.device, operand_dtype(hidden)).evaluate(objective, *inputs))


def _count_responses(labels: Tensor | ScoredTokens, cu_seqlens: Tensor | None) -> int:
    if isinstance(labels, ScoredTokens):
        name, responses = "labels", labels.counts.shape[0]
    elif cu_seqlens is not None:
        name, responses = "cu_seqlens", cu_seqlens.shape[0] - 1
    elif labels.ndim == 2:
        name, responses = "hidden", labels.shape[0]
    else:
        raise ValueError(
            f"hidden must be [2B, T, H] and labels [2B, T], unless cu_seqlens is given, "
            f"but labels is {list(labels.shape)}"
        )
    check_pair_count(name, responses)
    return responses
