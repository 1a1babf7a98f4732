"""Sets a result file of the head benchmark against the speeds that the head aims for on an H100."""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..harness.batches import PRESETS
from ..harness.contenders import BARE, EIGHT_BIT, LARGE_WORKSPACE, OURS, PLAIN
from ..harness.graphs import captured_name
from ..harness.peers import PEERS
from ..harness.report import Row, by_case, markdown

Case = dict[str, Row]  # by contender
REPLAYED = captured_name(OURS)


class Target(NamedTuple):
    name: str
    values: list[float | None]  # one for each case that it covers, and None where that was not measured
    bound: float
    is_ceiling: bool = True
    is_on_mean: bool = False


def ratio(case: Case, above: Sequence[str], below: str) -> float | None:
    """The time of the fastest of `above`, over that of `below`."""
    times = [case[name]["ms"] for name in above if "ms" in case.get(name, {})]
    return min(times) / case[below]["ms"] if times and "ms" in case.get(below, {}) else None


def targets(cases: list[Case]) -> list[Target]:
    def ratios(above: Sequence[str], below: str, covers: Callable[[Row], bool] = bool) -> list[float | None]:
        return [ratio(case, above, below) for case in cases if covers(case[OURS])]

    def is_wide(row: Row) -> bool:
        return PRESETS[row["model"]].channels >= 2048

    def has_pairs(row: Row, least: int) -> bool:
        return not row["case"].isdigit() or int(row["case"]) >= least

    peers = [*PEERS, *map(captured_name, PEERS)]
    wide = ratios([REPLAYED], BARE, lambda row: has_pairs(row, 4) and is_wide(row))
    narrow = ratios([REPLAYED], BARE, lambda row: has_pairs(row, 4) and not is_wide(row))
    frozen = ratios(peers, EIGHT_BIT, lambda row: has_pairs(row, 8) and is_wide(row) and row["head"] == "frozen")
    unsloth = ratios(["unsloth", captured_name("unsloth")], REPLAYED)
    matmuls = [case[OURS].get("matmuls") for case in cases if case[OURS]["case"] == "long"]
    return [
        Target("Captured over bare matmuls, H >= 2048, from 4 pairs", wide, 1.1),
        Target("Captured over bare matmuls, H < 2048, from 4 pairs", narrow, 1.25),
        Target("Unsloth at its best over captured", unsloth, 2, is_ceiling=False, is_on_mean=True),
        Target("Large workspace over torch.compile", ratios([LARGE_WORKSPACE], "compiled-scored"), 1),
        Target("Matmuls at long context", matmuls, 4.5),
        Target("Fastest peer over 8-bit, frozen, H >= 2048, from 8 pairs", frozen, 2, is_ceiling=False),
        Target(
            "Plain backend over bare matmuls, from 3 pairs", ratios([PLAIN], BARE, lambda row: has_pairs(row, 3)), 3
        ),
    ]


def line(target: Target) -> list[str]:
    values = [value for value in target.values if value is not None]
    aim = f"{'at most' if target.is_ceiling else 'at least'} {target.bound:g}{' in the mean' * target.is_on_mean}"
    described = [target.name, aim, f"{len(values)} of {len(target.values)}"]
    if not values:
        return [*described, "", "", "not measured"]
    mean = statistics.geometric_mean(values)
    judged = [mean] if target.is_on_mean else values
    misses = sum(value > target.bound if target.is_ceiling else value < target.bound for value in judged)
    verdict = "met" if not misses else "missed" if target.is_on_mean else f"missed in {misses}"
    return [*described, f"{min(values):.2f} to {max(values):.2f}", f"{mean:.2f}", verdict]


def table(rows: list[Row]) -> list[list[str]]:
    cases = list(by_case(row for row in rows if row["model"] in PRESETS).values())
    return [["Target", "Aim", "Cases measured", "Range", "Geometric mean", "Verdict"], *map(line, targets(cases))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    print(markdown(table(json.loads(parser.parse_args().results.read_text())["rows"])))
