"""Assign the files of a directory or repository to splits, by its dataset card or else by their names."""

import re
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any

from datasets.data_files import FILES_TO_IGNORE, SPLIT_KEYWORDS, sanitize_patterns
from fsspec.utils import glob_translate

from .files import COMPRESSIONS, FORMATS, get_format, is_hidden

KEYWORD_SPLITS = {keyword: str(split) for split, keywords in SPLIT_KEYWORDS.items() for keyword in keywords}
KEYWORD_SPLITS |= dict.fromkeys(("holdout", "heldout"), "test")
SHARD_NAME = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")
# Files in these formats may hold rows, so they are assigned to a split and raise an error when it is read.
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".feather", ".orc", ".avro", ".pkl", ".tar", ".7z", *COMPRESSIONS)


def select_config(card: dict[str, Any], config: str | None) -> dict[str, Any]:
    """Return the entry `config` of a dataset card's `configs`, or the default entry."""
    configs = {entry["config_name"]: entry for entry in card.get("configs") or () if isinstance(entry, dict)}
    configs = configs or {"default": {}}
    defaults = [
        name for name, entry in configs.items() if len(configs) == 1 or name == "default" or entry.get("default")
    ]
    if (name := config or next(iter(defaults), None)) not in configs:
        raise ValueError(f"config={config!r} must be one of {list(configs)}")
    return configs[name]


def assign_splits(file_names: list[str], config: dict[str, Any]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the data files of each split, and the data files whose names do not identify one split."""
    prefix = f"{PurePosixPath(config['data_dir'])}/".removeprefix("./") if config.get("data_dir") else ""
    names = [name for name in file_names if name.startswith(prefix) and is_data_file(name)]
    if config.get("data_files"):
        return match_patterns(names, prefix, sanitize_patterns(config["data_files"])), []
    keywords = {name: find_keywords(name.removeprefix(prefix)) for name in names}
    unassigned = [name for name in file_names if name.startswith(prefix) and has_misleading_suffix(name)]
    if not any(keywords.values()):
        return {"train": names}, unassigned
    # Beside `test`, `eval` is a split of its own and not a synonym.
    has_test = any({"test", "testing"} & found for found in keywords.values())
    aliases = KEYWORD_SPLITS | (dict.fromkeys(("eval", "evaluation"), "eval") if has_test else {})
    splits: dict[str, list[str]] = defaultdict(list)
    for name, found in keywords.items():
        is_shard = SHARD_NAME.fullmatch(name.removeprefix(prefix))  # Its name is the split's exact name.
        candidates = found if is_shard else {aliases[keyword] for keyword in found}
        (splits[candidates.pop()] if len(candidates) == 1 else unassigned).append(name)
    return dict(splits), unassigned


def is_data_file(name: str) -> bool:
    path = PurePosixPath(name)
    if is_hidden(name) or path.name in FILES_TO_IGNORE or path.name.startswith("~$"):  # "~$" is Excel's lock file.
        return False
    suffix = path.suffix.lower()
    return bool(get_format(name) or suffix in UNSUPPORTED_SUFFIXES or (suffix == ".txt" and find_keywords(path.name)))


def has_misleading_suffix(name: str) -> bool:
    """Return whether a file that is not read looks like data, as `train.jsonl.1` or `train-2` does."""
    suffixes = PurePosixPath(name.lower()).suffixes
    resembles_data = any(suffix in FORMATS for suffix in suffixes[:-1]) if suffixes else bool(find_keywords(name))
    return resembles_data and not is_hidden(name) and not is_data_file(name)


def find_keywords(name: str) -> set[str]:
    """Return the split keywords among the words of a path, in any case, as in `Train/a.csv` or `myTestSet.csv`."""
    if shard := SHARD_NAME.fullmatch(name):
        return {shard[1]}
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", re.sub(r"(?i)(he?o?ld)[-_ ]out", r"\1out", name))
    return {re.sub(r"(set|data|dataset|pairs)$", "", word.lower()) for word in words} & KEYWORD_SPLITS.keys()


def match_patterns(names: list[str], prefix: str, patterns: dict[str, list[str]]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = defaultdict(list)
    for split, split_patterns in patterns.items():
        for pattern in split_patterns:
            # fsspec accepts `**` only as a whole path component.
            glob = re.sub(r"\*\*(?=[^/])", "**/*", prefix + pattern.removeprefix("./"))
            matches = list(filter(re.compile(glob_translate(glob)).match, names))
            if not matches:
                raise ValueError(f"no data file matches {pattern!r}, which README.md lists for the split '{split}'")
            splits[str(split)] = list(dict.fromkeys([*splits[str(split)], *matches]))
    return dict(splits)
