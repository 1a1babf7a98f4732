"""The table of the step benchmark's rows."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from .cases import OURS, Case

Row = dict[str, Any]
HEADINGS = [
    "Trainer",
    "Model",
    "Batch",
    "Contender",
    "Examples/s",
    "Ours is",
    "Replayed",
    "Positions",
    "Peak GiB",
    "Start-up, s",
]


def case_of(row: Row) -> Case:
    return Case(**{each.name: row[each.name] for each in fields(Case)})


def table(rows: list[Row]) -> list[list[str]]:
    """Format `rows`. Positions are those that ran through a model while it was timed, with or without a gradient."""
    lines = [HEADINGS]
    for case in dict.fromkeys(map(case_of, rows)):
        own = [row for row in rows if case_of(row) == case]
        our_seconds = next((row.get("seconds") for row in own if row["contender"] == OURS), None)
        details = [{"full": "", "lora": "LoRA", "4-bit": "4-bit LoRA"}[case.tuning]]
        details += [f"{case.memory_cap_gib:g} GiB" if case.memory_cap_gib else ""]
        batch = case.layout if case.lengths == "typical" else f"{case.layout}, {case.lengths}"
        for row in own:
            names = (case.trainer.upper(), ", ".join(filter(None, [case.model, *details])), batch)
            contender = ", ".join(filter(None, [row["contender"], row.get("note")]))
            lines.append([*names, contender, *_format_cells(row, our_seconds)])
    return lines


def _format_cells(row: Row, our_seconds: float | None) -> list[str]:
    if "status" in row:
        return [row["status"], *[""] * 5]
    positions = row["positions"] + row["positions_without_gradient"]
    return [
        f"{row['examples'] / row['seconds']:.3g}",
        f"{row['seconds'] / our_seconds:.2f}x" if our_seconds else "",
        "" if row.get("replayed_share") is None else f"{row['replayed_share']:.0%}",
        f"{positions:,}" if positions else "",
        *("" if row.get(key) is None else f"{row[key]:.1f}" for key in ("peak_gib", "startup_seconds")),
    ]
