"""Read the rows of one data file. Nothing is extracted to a cache, so the rows are always the file's current ones."""

import io
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, Features
from fsspec.compression import compr
from huggingface_hub import HfFileSystem

from ..caching import hash_file
from ..columns import BATCH_SIZE, iterate_tables
from ..errors import DataError, convert_read_errors
from .parsers import parse_csv_rows, parse_json_rows

FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".lz4": "lz4"}
REMOTE_PREFIX = "hf://"

# A row, with its columns' features if the format declares them.
Record = tuple[dict[str, Any], Features | None]


def get_format(name: str) -> str | None:
    path = PurePosixPath(name.lower())
    if path.suffix == ".zip":
        return "zip"
    return FORMATS.get(PurePosixPath(path.stem).suffix if path.suffix in COMPRESSIONS else path.suffix)


def is_hidden(name: str) -> bool:
    *directories, _ = parts = name.split("/")
    return any(part.startswith(".") for part in parts) or any(part.startswith("__") for part in directories)


@dataclass(frozen=True)
class DataFile:
    """Describe a file at a local `path` or an `hf://` URL. `name` identifies it in errors, and has its suffix."""

    name: str
    path: str
    json_field: str | None = None

    @property
    def is_remote(self) -> bool:
        return self.path.startswith(REMOTE_PREFIX)

    def compute_digest(self) -> Any:
        """Hash the content, because a copy or a fast edit can preserve both the size and the mtime."""
        with convert_read_errors(self.name):
            return self.name, self.json_field, hash_file(self.path)

    def iterate_records(self) -> Iterator[Record]:
        open_file: Any = HfFileSystem().open if self.is_remote else open
        with convert_read_errors(self.name), open_file(self.path, "rb") as file:
            yield from self.parse_file(file, self.name)

    def parse_file(self, file: Any, name: str) -> Iterator[Record]:
        file_format = get_format(name)
        if compression := COMPRESSIONS.get(PurePosixPath(name).suffix.lower()):
            if compression not in compr:
                raise ValueError(f"{compression} compression requires the package of that format to be installed")
            file = compr[compression](file, mode="rb")
        if file_format == "zip":
            yield from self.parse_archive(file, name)
        elif file_format in ("json", "csv"):
            text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
            rows = parse_csv_rows(text) if file_format == "csv" else parse_json_rows(text, self.json_field)
            yield from ((row, None) for row in rows)
        elif file_format in ("parquet", "arrow"):
            reader = pq.ParquetFile(file) if file_format == "parquet" else pa.ipc.open_stream(file)
            features = Features.from_arrow_schema(reader.schema_arrow if file_format == "parquet" else reader.schema)
            tables = reader.iter_batches(BATCH_SIZE) if file_format == "parquet" else reader
            yield from ((row, features) for row in iterate_tables(tables, features))
        else:
            raise DataError(f"{name} must end in one of {', '.join(FORMATS)}, with or without a suffix such as .gz.")

    def parse_archive(self, file: Any, name: str) -> Iterator[Record]:
        """Read every member. One without a suffix has the format in the archive's name, as in `pairs.jsonl.zip`."""
        with zipfile.ZipFile(file) as archive:
            for member in sorted(archive.namelist()):
                path = PurePosixPath(member)
                if member.endswith("/") or is_hidden(member) or path.stem.upper() in ("README", "LICENSE"):
                    continue
                with archive.open(member) as content:
                    yield from self.parse_file(content, f"{name}/{member}" if path.suffix else name[: -len(".zip")])


@dataclass(frozen=True)
class SavedDataset:
    """Provide the interface of `DataFile` for a data set that `datasets` has opened."""

    name: str
    dataset: Dataset
    is_remote = False

    def compute_digest(self) -> Any:
        return self.dataset._fingerprint, [hash_file(file["filename"]) for file in self.dataset.cache_files]

    def iterate_records(self) -> Iterator[Record]:
        features = self.dataset.features
        with convert_read_errors(self.name):
            tables = self.dataset.with_format("arrow").iter(BATCH_SIZE)
            yield from ((row, features) for row in iterate_tables(tables, features))
