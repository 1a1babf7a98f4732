"""The settings that RPO adds to TRL's."""

from dataclasses import dataclass, field

from trl import DPOConfig

from ..checks import check_choice, check_number, check_type
from ..loss_types import LOSS_TYPES
from ..objective import check_sft
from .fast_step.settings import Settings

_CHECKPOINTING = [f"{kind}_checkpointing{end}" for kind in ("gradient", "activation") for end in ("", "_kwargs")]
_DIVERGENCES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")


@dataclass
class RPOConfig(DPOConfig):
    """`trl.DPOConfig`, plus the SFT term on the chosen responses, prompt sharing and the fast step."""

    loss_type: list[str] = field(
        default_factory=lambda: ["sigmoid"],
        metadata={"help": f"The preference losses, which loss_weights combines: {', '.join(LOSS_TYPES)}."},
    )
    # `__post_init__` replaces None in these two.
    eta: float = field(
        default=None,  # type: ignore[assignment]
        metadata={
            "help": "Weight of the SFT term on the chosen responses. 0 gives plain DPO. By default 0.005, but 0 for "
            "'simpo' and 1 for 'cpo' and 'orpo'."
        },
    )
    sft_reduction: str = field(
        default=None,  # type: ignore[assignment]
        metadata={
            "help": "'sum': eta * beta * a response's summed loss, as in the paper. 'mean': eta * a response's mean "
            "token loss, as in its appendix. 'token_mean': eta * the batch's mean token loss, as TRL's rpo_alpha was. "
            "By default 'sum', but 'token_mean' for a reference-free loss."
        },
    )
    gamma: float | None = field(
        default=None,
        metadata={"help": "The target reward margin of 'simpo'. By default 0.5."},
    )
    master_weights: bool = field(
        default=True,
        metadata={
            "help": "Accumulate the updates of 16-bit parameters in float32 precision. False rounds each update."
        },
    )
    eight_bit: bool = field(
        default=False,
        metadata={"help": "Score a large frozen lm-head in 8 bits where the GPU allows it. This is less accurate."},
    )
    share_prompts: bool = field(
        default=True,
        metadata={
            "help": "Run each batch as one row without padding, each prompt once. A model or batch for which that "
            "would change the result runs padded."
        },
    )
    fast_step: bool | None = field(
        default=None,
        metadata={
            "help": "Regroup each update's pairs into microbatches, checkpoint only the layers that do not fit, and "
            "on a GPU compile them. On by default. True also replays CUDA graphs, and compiles on a CPU.",
            "nargs": "?",
            "const": True,
        },
    )
    max_memory_gib: float | None = field(
        default=None,
        metadata={"help": "The most memory that the fast step plans for in each process. By default, what is free."},
    )
    tokens_per_pass: int | None = field(
        default=None,
        metadata={"help": "The most tokens in a microbatch. By default, 2048 on a CPU and 4096 or 8192 elsewhere."},
    )
    # Older releases of TRL have True as the default, which could not be told from a user's True.
    gradient_checkpointing: bool | None = field(
        default=None,
        metadata={
            "help": "Recompute all layers' activations in the backward pass, or none. By default, the fast step "
            "recomputes those that do not fit, and without it all are recomputed.",
            "nargs": "?",
            "const": True,
        },
    )
    as_chat: bool | None = field(
        default=None,
        metadata={
            "help": "True applies the chat template to plain-text pairs, and False keeps them as they are. By default, "
            "text that would be joined without a separator is an error for a model with a chat template.",
            "nargs": "?",
            "const": True,
        },
    )
    rpo_alpha: float | None = field(
        default=None,
        metadata={"help": "Refused. For what this did in TRL, set eta to its value and sft_reduction to 'token_mean'."},
    )

    # No field, because it follows from the others. A pickled config may lack it, and then its setting is obeyed.
    recompute_as_needed = False

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in _CHECKPOINTING:
            self.recompute_as_needed = False

    def __post_init__(self) -> None:
        if self.rpo_alpha is not None:
            raise ValueError(
                f"In place of rpo_alpha={self.rpo_alpha}, write eta={self.rpo_alpha}, sft_reduction='token_mean'. "
                "rpo_alpha was TRL's setting for another paper's method (arXiv 2404.19733), and that is the same loss."
            )
        self._resolve_loss_settings()
        check_type("master_weights", self.master_weights, bool)
        check_type("eight_bit", self.eight_bit, bool)
        is_unspecified = all(getattr(self, name, None) is None for name in _CHECKPOINTING)
        # transformers 5.23 renamed the setting. TRL turns on the new one.
        if self.gradient_checkpointing is None and not hasattr(self, "activation_checkpointing"):
            self.gradient_checkpointing = True
        super().__post_init__()
        self.recompute_as_needed = is_unspecified
        Settings.read(self)

    def _resolve_loss_settings(self) -> None:
        """Validate the loss's settings, and fill in the defaults that depend on `loss_type`."""
        if isinstance(self.loss_type, str):
            self.loss_type = [self.loss_type]
        if not self.loss_type:
            raise ValueError("loss_type must name at least one loss.")
        for name in self.loss_type:
            check_choice("loss_type", name, LOSS_TYPES)
        defaults = LOSS_TYPES["sigmoid" if self.uses_reference() else self.loss_type[0]]
        self.eta = defaults.eta if self.eta is None else self.eta
        self.sft_reduction = defaults.sft_reduction if self.sft_reduction is None else self.sft_reduction
        check_sft(self.eta, self.sft_reduction)
        check_number("beta", self.beta)
        check_number("discopop_tau", self.discopop_tau)
        check_number("gamma", self.get_gamma(), allow_zero=True)
        check_number("label_smoothing", self.label_smoothing, allow_zero=True)
        check_choice("f_divergence_type", self.f_divergence_type, _DIVERGENCES)
        if self.gamma and "simpo" not in self.loss_type:
            raise ValueError(f"gamma={self.gamma} is read only by loss_type='simpo', not by {self.loss_type}.")
        if self.label_smoothing >= 0.5 and any(map(self.get_label_smoothing, self.loss_type)):
            raise ValueError(f"label_smoothing must be below 0.5, not {self.label_smoothing}")
        for name in ("precompute_ref_log_probs", "sync_ref_model"):
            if getattr(self, name) and not self.uses_reference():
                raise ValueError(f"{name}=True needs a reference, and loss_type={self.loss_type} uses none.")

    def uses_reference(self) -> bool:
        """Check whether any of the loss types reads a reference."""
        return any(LOSS_TYPES[name].uses_reference for name in self.loss_type)

    def get_gamma(self) -> float:
        """Return SimPO's target margin."""
        return LOSS_TYPES["simpo"].gamma if self.gamma is None else self.gamma

    def get_label_smoothing(self, loss_type: str) -> float | None:
        """Return the smoothing that one loss type applies, or None for none.

        TRL never smooths "sigmoid". Beside a loss type that TRL does smooth, it stays unsmoothed here too.
        """
        smoothed = {name for name in self.loss_type if "label_smoothing" in LOSS_TYPES[name].options}
        if any(name != "sigmoid" and LOSS_TYPES[name].uses_reference for name in smoothed):
            smoothed.discard("sigmoid")
        return self.label_smoothing if self.label_smoothing and loss_type in smoothed else None
