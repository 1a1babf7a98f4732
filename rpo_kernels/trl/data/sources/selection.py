"""Evaluate a split expression, such as `train[:80%]+test`, on a list of sources."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from datasets import Dataset, Features, ReadInstruction, load_dataset, load_from_disk
from huggingface_hub.repocard import metadata_load

from ..errors import DataError, MissingSplitError, convert_read_errors
from ..layouts import has_response_fields
from .files import DataFile, SavedDataset, get_format
from .hub import HubRepository
from .splits import assign_splits, select_config

logger = logging.getLogger(__name__)

Shard = DataFile | SavedDataset
# Maps a split's name to a function that returns its shards, so that only requested splits are downloaded.
Splits = dict[str, Callable[[], list[Shard]]]
ANY_SPLIT = "*"
REPO_ID = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*(?:/\w[\w.-]*)?)")
METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


@dataclass(frozen=True)
class Selection:
    """Describe the rows from index `start` to `stop` of the concatenated `shards`."""

    shards: tuple[Shard, ...]
    start: int = 0
    stop: int | None = None

    def iterate_rows(self) -> Iterator[tuple[str, int, dict[str, Any], Features | None]]:
        """Yield each row's file name, its index in that file, the row and its declared features."""
        rows = (
            (shard.name, index, *record)
            for shard in self.shards
            for index, record in enumerate(shard.iterate_records())
        )
        return islice(rows, self.start, self.stop)


def is_file(source: str) -> bool:
    """Return whether `source` names one file, and not a directory or a data set on the Hub."""
    path = Path(source).expanduser()
    return path.is_file() or (get_format(path.name) is not None and not path.is_dir())


def is_local(source: str) -> bool:
    return is_file(source) or Path(source).expanduser().is_dir() or not REPO_ID.fullmatch(source)


def select_rows(
    sources: list[str], split: str, config: str | None, revision: str | None, streaming: bool
) -> list[Selection]:
    """Return the rows of `split`. A slice applies to the concatenation of that split of all `sources`."""
    if revision is not None and all(map(is_local, sources)):
        raise DataError(f"revision={revision!r} applies only to a data set on the Hub, and {sources} is local.")
    opened = [(source, open_source(source, config, revision, streaming)) for source in sources]
    terms = [re.split(r"(?=\[)", term.strip(), maxsplit=1) for term in str(split).split("+")]
    if len({name for name, *_ in terms}) > 1 and (files := [name for name, splits in opened if ANY_SPLIT in splits]):
        raise DataError(f"split={split!r} joins different splits, and {files[0]} has only one.")
    selections = []
    for name, *bounds in terms:
        shards = tuple(shard for source, splits in opened for shard in get_shards(source, splits, name))
        selections += [slice_shards(shards, bounds[0])] if bounds else [Selection((shard,)) for shard in shards]
    return selections


def get_shards(source: str, splits: Splits, name: str) -> list[Shard]:
    names = [name] if name in splits else list(splits) if name == "all" or ANY_SPLIT in splits else []
    if not names:
        raise MissingSplitError(f"{source} has no split {name!r}. Its splits are {list(splits)}.")
    with convert_read_errors(source):
        return [shard for name in names for shard in splits[name]()]


def slice_shards(shards: tuple[Shard, ...], bounds: str) -> Selection:
    is_relative = "%" in bounds or "-" in bounds
    row_count = sum(1 for _ in Selection(shards).iterate_rows()) if is_relative else sys.maxsize
    try:
        (absolute,) = ReadInstruction.from_spec(f"split{bounds}").to_absolute({"split": row_count})
    except ValueError as error:
        raise DataError(f"split has the invalid slice {bounds}: {error}. Write it as [:100] or [80%:].") from None
    return Selection(shards, absolute.from_, absolute.to)


def open_source(source: str, config: str | None, revision: str | None, streaming: bool) -> Splits:
    path = Path(source).expanduser().absolute()
    with convert_read_errors(source):
        if not is_local(source):
            repository = HubRepository.resolve_revision(source.removeprefix("hf://datasets/"), revision)
            return open_directory(
                source, repository.file_names, repository.get_path, config, repository.commit, streaming
            )
        if path.is_file():
            return {ANY_SPLIT: lambda: [DataFile(source, str(path))]}
        if not path.is_dir():
            raise DataError(f"There is no file or directory {path}.")
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            return wrap_datasets(source, load_from_disk(str(path)))
        files = (
            root / name for root, _, names in path.walk(on_error=raise_error, follow_symlinks=True) for name in names
        )
        file_names = sorted(file.relative_to(path).as_posix() for file in files)
        return open_directory(str(path), file_names, lambda name, _: str(path / name), config, None, streaming)


def raise_error(error: OSError) -> None:
    raise error


def wrap_datasets(source: str, opened: Any) -> Splits:
    splits = {ANY_SPLIT: opened} if isinstance(opened, Dataset) else opened
    return {str(name): partial(list, [SavedDataset(source, dataset)]) for name, dataset in splits.items()}


def open_directory(
    source: str,
    file_names: list[str],
    get_path: Callable[[str, bool], str],
    config_name: str | None,
    commit: str | None,
    streaming: bool,
) -> Splits:
    """Open a local directory, or the Hub repository at `commit`."""
    if (script := f"{PurePosixPath(source).name}.py") in file_names and commit:
        raise ValueError(f"it is defined by the script {script}, and dataset scripts are not supported")
    paths = list(map(PurePosixPath, file_names))
    if any(path.name in METADATA_NAMES for path in paths) and any(
        path.suffix.lower() in IMAGE_SUFFIXES for path in paths
    ):
        return wrap_datasets(source, load_dataset(source, config_name, revision=commit))  # the ImageFolder format
    card = metadata_load(get_path("README.md", False)) if "README.md" in file_names else None
    config = select_config(card or {}, config_name)
    splits, unassigned = assign_splits(file_names, config)
    if not (any(splits.values()) or unassigned):
        reason = f", and dataset scripts such as {script} are not supported" if script in file_names else ""
        raise ValueError(f"it has no data files{reason}")

    def open_files(names: list[str]) -> list[Shard]:
        return [DataFile(f"{source}/{name}", get_path(name, streaming), config.get("field")) for name in names]

    # The user cannot rename a file on the Hub.
    if ambiguous := [] if commit else [file.name for file in open_files(unassigned) if may_hold_pairs(file)]:
        raise DataError(
            f"The split of {ambiguous[0]} is ambiguous. Put exactly one of 'train', 'validation' and 'test' in its "
            "path, or pass the files as a list."
        )
    if unassigned:
        logger.warning("In %s, these files belong to no split and are not read: %s", source, ", ".join(unassigned))
    return {split: partial(open_files, names) for split, names in splits.items()}


def may_hold_pairs(file: Shard) -> bool:
    with suppress(DataError):
        return any(has_response_fields(row) for row, _ in islice(file.iterate_records(), 1))
    return False
