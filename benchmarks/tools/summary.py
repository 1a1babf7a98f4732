"""Makes the tables and the plots of the README and of results/README.md from the committed result files.

A table stands between `<!-- name -->` and `<!-- end -->`. Run this after changing a result file.
"""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path

from ..harness.contenders import BARE, EIGHT_BIT, LARGE_WORKSPACE, OURS, PLAIN
from ..harness.graphs import captured_name
from ..harness.report import Row, by_case, case_label, machine_line, markdown
from ..harness.steps import report as step_report

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", RESULTS / "README.md"]
NAMES = {
    OURS: "**rpo_kernels**",
    EIGHT_BIT: "rpo_kernels, `eight_bit=True`",
    LARGE_WORKSPACE: "rpo_kernels, large workspace",
    PLAIN: "rpo_kernels, plain backend",
    "compiled-scored": "`torch.compile`, scored tokens",
    "unsloth": "Unsloth",
    "trl": "TRL",
    "cce": "Cut Cross-Entropy",
    "eager-scored": "Eager, scored tokens",
    "verl": "verl",
    "liger-per-token": "Liger, per token",
    "liger": "Liger DPO, all positions",
    "eager-all": "Eager, all positions",
    "cce-unfiltered": "Cut Cross-Entropy, unfiltered",
    "compiled-all": "`torch.compile`, all positions",
    "torch-fused": "`F.linear_cross_entropy`",
    BARE: "Bare matmuls",
}
NAMES |= {captured_name(name): captured_name(label) for name, label in NAMES.items()}


def rows_of(name: str) -> list[Row]:
    return json.loads((RESULTS / f"{name}.json").read_text())["rows"]


def measured(contender: str) -> list[tuple[float, Row]]:
    """Each H100 case that the contender finished: its time over ours, and its row."""
    cases = by_case(rows_of("h100/heads")).values()
    return [
        (case[contender]["ms"] / case[OURS]["ms"], case[contender]) for case in cases if "ms" in case.get(contender, {})
    ]


def h100_contenders() -> list[str]:
    return [name for name in NAMES if name != BARE and measured(name)]


def real_error(contender: str) -> str:
    """On SmolLM2's hidden states. Where the H100 has no figure and the CPU runs the same code, it is the CPU's."""
    if contender == EIGHT_BIT:
        return next(f"{row['token_rms']:.0e}" for row in rows_of("h100/eight_bit_smollm2") if "8-bit" in row["path"])
    machines = {"h100": ""} | ({"cpu": " (on a CPU)"} if contender.startswith(("eager", "compiled")) else {})
    for machine, note in machines.items():
        for row in rows_of(f"{machine}/heads_smollm2_real"):
            if row["contender"] == contender and "logp_rms_error" in row:
                return f"{row['logp_rms_error']:.0e}{note}"
    return "not measured"


def headline() -> list[list[str]]:
    lines = [["", "Time, mean", "Time, range", "Cases it wins", "Extra MiB, median", "Log-prob error"]]
    for name in h100_contenders():
        ratios, rows = zip(*measured(name), strict=True)
        memories = [row["extra_mib"] for row in rows if "extra_mib" in row]  # A captured row has none of its own.
        spread = [f"{min(ratios):.2f} to {max(ratios):.2f}", f"{sum(ratio < 1 for ratio in ratios)} of {len(ratios)}"]
        lines.append(
            [
                NAMES[name],
                f"{statistics.geometric_mean(ratios):.2f}x",
                *(["", ""] if name == OURS else spread),
                *([f"{statistics.median(memories):,.0f}", real_error(name)] if memories else ["", ""]),
            ]
        )
    return lines


def against_ours(row: Row, ours: Row) -> str:
    return f"{row['ms'] / ours['ms']:.2f} ({row['extra_mib']:,.0f})" if "ms" in row else row["status"].split(" (")[0]


def each_case() -> list[list[str]]:
    peers = {
        "unsloth": "Unsloth",
        "trl": "TRL",
        "liger": "Liger DPO",
        "cce": "CCE",
        "eager-all": "Eager, all",
        "compiled-scored": "Compiled",
    }
    lines = [["Head", "Batch", "Trains", "Ours, ms (MiB)", "Matmuls", "Over bare", "8-bit", *peers.values()]]
    for (model, case, head), rows in by_case(rows_of("h100/heads")).items():
        ours, trains = rows[OURS], head == "trainable"
        planned_ms = rows[BARE]["ms"] * ours["matmuls"] / (4 if trains else 3)
        others = (against_ours(rows[name], ours) for name in peers)
        figures = [
            f"{ours['ms']:.1f} ({ours['extra_mib']:.0f})",
            f"{ours['matmuls']:.1f}",
            f"{ours['ms'] / planned_ms:.2f}",
            against_ours(rows[EIGHT_BIT], ours) if EIGHT_BIT in rows else "",
        ]
        lines.append([model, case_label(case), "yes" if trains else "no", *figures, *others])
    return lines


def one_case(name: str) -> list[list[str]]:
    keys = ("logp_rms_error", "logp_max_error", "grad_hidden_error", "grad_weight_error")
    lines = [["", "Trainable, ms", "Frozen, ms", "Extra MiB", "Log-prob rms", "Log-prob max", "dH", "dW"]]
    trainable, frozen = by_case(rows_of(name)).values()
    for contender in NAMES:
        times = [part.get(contender, {}).get("ms") for part in (trainable, frozen)]
        if any(times):
            row = trainable.get(contender) or frozen[contender]
            cells = ["" if ms is None else f"{ms:,.{1 if ms < 100 else 0}f}" for ms in times]
            memory = f"{row['extra_mib']:,.0f}" if "extra_mib" in row else ""
            lines.append([NAMES[contender], *cells, memory, *(f"{row[key]:.1e}" if key in row else "" for key in keys)])
    return lines


def growth() -> list[list[str]]:
    lines = [["Batch", "Tokens", "Head", "Workspace, MiB", "Extra MiB", "Time, s", "Over bare"]]
    for name in ("cpu/growth", "cpu/small_workspace"):
        for (_, case, head), rows in by_case(rows_of(name)).items():
            ours = rows[OURS]
            figures = (f"{ours['extra_mib']:.0f}", f"{ours['ms'] / 1e3:.2f}", f"{ours['ms'] / rows[BARE]['ms']:.2f}")
            lines.append([case_label(case), f"{ours['tokens']:,}", head, str(ours["workspace_mib"]), *figures])
    return lines


def rows_of_all(machine: str, prefix: str) -> list[Row]:
    return [
        row
        for path in sorted((RESULTS / machine).glob(f"{prefix}_*.json"))
        for row in rows_of(f"{machine}/{path.stem}")
    ]


def load_eager_steps() -> list[tuple[str, Row, Row, Row]]:
    """On the H100: each case's model, and its rows for TRL, for our head alone and for our head and packing."""
    rows = rows_of_all("h100", "step")
    cases = zip(rows[::3], rows[1::3], rows[2::3], strict=True)
    return [(stock["model"] + (", LoRA" if stock["lora"] else ""), stock, head, both) for stock, head, both in cases]


def steps() -> list[list[str]]:
    lines = [["Model", "Batch", "TRL, pairs/s", "Head alone", "Head and packing", "TRL, peak MiB", "Ours, peak MiB"]]
    for model, stock, padded, shared in load_eager_steps():
        gains = (f"{row['pairs_per_s'] / stock['pairs_per_s']:.2f}x" for row in (padded, shared))
        peaks = (f"{row['peak_mib']:,.0f}" for row in (stock, shared))
        lines.append([model, case_label(stock["case"]), f"{stock['pairs_per_s']:.3g}", *gains, *peaks])
    return lines


def interfaces(machine: str) -> list[list[str]]:
    """`token_logprobs` is left out: in the files it is within a few launches of `fused_rpo_loss`."""
    cells: dict[tuple[str, str, str], dict[str, str]] = {}
    for row in rows_of(f"{machine}/interfaces"):
        if row.get("call", "token_logprobs") != "token_logprobs":
            cell = f"{row['ms']:,.1f} ({row['ratio']:.2f}x)"
            cells.setdefault((f"`{row['call']}`", row["setting"], row["size"]), {})[row["mode"]] = cell
    lines = [[*key, cells[key].get("training", ""), cells[key]["evaluation"]] for key in cells]
    return [["Call", "Setting", "Size", "Training, ms", "Evaluation, ms"], *lines]


def eight_bit_errors() -> list[list[str]]:
    keys = ("token_rms", "token_max", "sequence_rms", "grad_hidden", "grad_row_p99")
    lines = [["Model", "Path", "Token, rms", "Token, max", "Sequence, rms", "dH", "dH row, 99th percentile"]]
    for name in ("h100/eight_bit_gpt2", "h100/eight_bit_smollm2", "cpu/eight_bit_smollm2_1.7b"):
        for row in rows_of(name):
            lines.append([row["model"].split("/")[-1], row["path"], *(f"{row[key]:.1e}" for key in keys)])
    return lines


def eight_bit_speed(name: str) -> list[list[str]]:
    def cell(row: Row) -> str:
        return f"**{row['gain']:.2f}x**" if row["within_limits"] else f"{row['gain']:.2f}x"

    cells = {(row["model"].split("/")[-1], case_label(row["case"])): cell(row) for row in rows_of(name)}
    models, cases = (dict.fromkeys(names) for names in zip(*cells, strict=True))
    return [["Head", *cases], *([model, *(cells.get((model, case), "") for case in cases)] for model in models)]


TABLES: dict[str, Callable[[], list[list[str]]]] = {
    "headline": headline,
    "each case": each_case,
    "real states, h100": lambda: one_case("h100/heads_smollm2_real"),
    "real states, cpu": lambda: one_case("cpu/heads_smollm2_real"),
    "dense": lambda: one_case("h100/heads_dense"),
    "growth": growth,
    "training, h100": lambda: step_report.table(rows_of_all("h100", "train")),
    "training, cpu": lambda: step_report.table(rows_of_all("cpu", "train")),
    "steps, h100": steps,
    "interfaces, h100": lambda: interfaces("h100"),
    "interfaces, cpu": lambda: interfaces("cpu"),
    "eight bit errors": eight_bit_errors,
    "eight bit speed": lambda: eight_bit_speed("h100/eight_bit"),
    "eight bit real speed": lambda: eight_bit_speed("h100/eight_bit_widened"),
}


def with_tables(page: str) -> str:
    def table(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{markdown(TABLES[match[1]]())}\n<!-- end -->"

    return re.sub(r"<!-- ([^\n]+) -->\n.*?<!-- end -->", table, page, flags=re.DOTALL)


def plot_heads(path: Path) -> None:
    from matplotlib.figure import Figure

    names = h100_contenders()
    figure = Figure(figsize=(10, 0.8 + 0.3 * len(names)), layout="constrained")
    times, memories = figure.subplots(1, 2, sharey=True)
    for position, name in enumerate(names):
        ratios, rows = zip(*measured(name), strict=True)
        for axes, values in ((times, ratios), (memories, [row["extra_mib"] for row in rows if "extra_mib" in row])):
            color = "C1" if name.startswith(OURS) else "C0"
            axes.plot(
                values, [position + (index % 8 - 3.5) / 16 for index in range(len(values))], ".", c=color, alpha=0.6
            )
    times.axvline(1, color="C1", linewidth=1)
    times.set_yticks(range(len(names)), [re.sub("[*`]", "", NAMES[name]) for name in names])
    times.invert_yaxis()
    for axes, base, label in (
        (times, 2, "time over ours (left of 1 is faster)"),
        (memories, 10, "MiB beyond the gradients"),
    ):
        axes.set_xscale("log", base=base)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlabel(label)
        axes.grid(axis="x", alpha=0.3)
    machine = json.loads((RESULTS / "h100/heads.json").read_text())["machine"]
    figure.suptitle(f"Loss and backward, one dot a case. {machine_line(machine)}", fontsize=11)
    figure.savefig(path, dpi=110)


def plot_steps(path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    gpu, cpu = figure.subplots(1, 2)
    on_gpu = [
        (f"{model}, {case_label(stock['case'])}", ours["pairs_per_s"] / stock["pairs_per_s"])
        for model, stock, _, ours in load_eager_steps()
        if stock["case"] != "equal"
    ]
    gpu.bar_label(gpu.barh(*zip(*on_gpu, strict=True), color="C1"), fmt="%.2fx", padding=8, fontsize=8)
    gpu.set_title("RPOTrainer on an H100,\nat commit 78d386e", fontsize=11)

    speeds: dict[str, dict[str, float]] = {}
    for row in rows_of_all("cpu", "train"):
        speeds.setdefault(f"{row['trainer'].upper()}, {row['layout']}", {})[row["contender"]] = 1 / row["seconds"]
    for label, prefix, color, shift in (("TRL's best settings", "trl", "C0", -0.2), ("rpo_kernels", "ours", "C1", 0.2)):
        gains = [max(case[name] for name in case if name.startswith(prefix)) / case["trl"] for case in speeds.values()]
        bars = cpu.barh([index + shift for index in range(len(gains))], gains, 0.4, color=color, label=label)
        cpu.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
    cpu.set_yticks(range(len(speeds)), list(speeds))
    cpu.set_title("A small model on a CPU,\nwhere TRL's head has no fast kernel", fontsize=11)
    figure.legend(loc="outside lower center", ncols=2, fontsize=9, frameon=False)
    for axes in (gpu, cpu):
        axes.axvline(1, color="black", linewidth=1)
        axes.invert_yaxis()
        axes.margins(x=0.18)
        axes.set_xlabel("speed of a whole step, over TRL with its defaults")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text()))
    plot_heads(ROOT / "docs" / "h100.png")
    plot_steps(ROOT / "docs" / "steps.png")
