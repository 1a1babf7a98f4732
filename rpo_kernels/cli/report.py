"""Print a table and draw a picture of a run's held-out metrics."""

from pathlib import Path

from matplotlib.figure import Figure

# The first three that a trainer logs are reported.
METRIC_LABELS = {
    "eval_rewards/margins": "reward margin",
    "eval_rewards/accuracies": "reward accuracy",
    "eval_nll_loss": "chosen NLL",
    "eval_loss": "loss",
    "eval_mean_token_accuracy": "token accuracy",
}
MAX_TABLE_ROWS = 10


def report_evaluations(evaluations: list[dict[str, float]], picture_path: Path) -> None:
    names = [name for name in METRIC_LABELS if all(name in entry for entry in evaluations)][:3]
    stride = -(-len(evaluations) // MAX_TABLE_ROWS)
    print(f"\nHeld-out rows:\n{'update':>8}" + "".join(f"{METRIC_LABELS[name]:>17}" for name in names))
    for entry in [*evaluations[:-1:stride], evaluations[-1]]:
        print(f"{entry['step']:>8}" + "".join(f"{entry[name]:>17.4g}" for name in names))

    figure = Figure(figsize=(3.6 * len(names), 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        axes.plot([entry["step"] for entry in evaluations], [entry[name] for entry in evaluations], ".-")
        axes.set(title=f"Held-out {METRIC_LABELS[name]}", xlabel="update")
        axes.grid(alpha=0.3)
    figure.savefig(picture_path, dpi=110)
    print(f"The picture is in {picture_path}")
