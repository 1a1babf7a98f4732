"""Parse JSON and CSV so that every string stays as it was written.

The builders of `datasets` infer types, and no option disables that completely: "2024-01-01" becomes a timestamp, and a
CSV row with a missing cell gets an empty response.
"""

import csv
import json
import re
import reprlib
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from ..errors import DataError
from ..json_values import DEPTH_MESSAGE
from ..layouts import canonicalize_fields, get_canonical_names, has_response_fields
from ..prompts import PROMPT_FIELDS

MAX_PREAMBLE_LINES = 20
NOT_BLANK = re.compile(r"\S")
SERIALIZED_MESSAGES = re.compile(
    r"""\[?\s*\{\s*["'](role|content|from)["']\s*:.*["'](role|content|value)["']\s*:""", re.DOTALL
)


def parse_json_rows(file: TextIO, field: str | None = None) -> Iterator[dict[str, Any]]:
    """Parse a sequence of objects or arrays. With `field`, the rows are under that key of each object."""
    # pandas writes a missing value as NaN.
    decoder = json.JSONDecoder(object_pairs_hook=build_unique_dict, parse_constant=lambda _: None)
    row_count = 0
    for line_number, line in enumerate(file, start=1):
        is_complete = line.strip()[:1] + line.strip()[-1:] in ("", "{}")
        text, end = line if is_complete else line + file.read(), 0
        while start := NOT_BLANK.search(text, end):
            try:
                value, end = decoder.raw_decode(text, start.start())
            except json.JSONDecodeError as error:
                location = f"line {line_number + error.lineno - 1} is not valid JSON at column {error.colno}"
                raise ValueError(f"{location}: {error.msg}") from None
            except RecursionError:
                raise ValueError(f"line {line_number}: {DEPTH_MESSAGE}") from None
            value = value[field] if field else value
            for row in value if isinstance(value, list) else [value]:
                row_count += 1
                if not isinstance(row, dict):
                    raise ValueError(f"pair {row_count} is {reprlib.repr(row)}, and not an object with fields")
                yield row


def parse_csv_rows(file: TextIO) -> Iterator[dict[str, Any]]:
    """Parse the rows below the header. Every cell is a string."""
    csv.field_size_limit(2**31 - 1)
    preamble_count, header, delimiter = find_header(file)
    has_padding = f"{delimiter} " in header
    reader = csv.reader(chain([header], file), delimiter=delimiter, skipinitialspace=has_padding, strict=True)
    names = [cell.strip() for cell in next(reader)]
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped != names:  # Concatenated files repeat the header.
                yield build_csv_row(names, cells)
    except UnicodeDecodeError:
        raise
    except (csv.Error, ValueError, DataError) as error:
        raise ValueError(f"line {preamble_count + reader.line_num}: {error}") from None


def find_header(file: TextIO) -> tuple[int, str, str]:
    """Return the index, text and delimiter of the first line that names both response columns."""
    delimiters, lines = ",;\t|", []
    for index, line in enumerate(islice(file, MAX_PREAMBLE_LINES + 1)):
        lines.append(line.strip())
        if declared := re.match(r'"?sep=([^"\r\n])', line, re.IGNORECASE):
            delimiters = declared[1] + delimiters
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if has_response_fields([cell.strip() for cell in cells]):
                return index, line, delimiter
    first_line = "".join(lines[:1])[:60]
    raise ValueError(f"no header names the columns 'chosen' and 'rejected'. Line 1 is {first_line!r}")


def build_csv_row(names: list[str], cells: list[str]) -> dict[str, Any]:
    """Treat an empty prompt cell as a missing value. One of the two responses may be empty."""
    if len(cells) < len(names) or any(cells[len(names) :]):
        raise ValueError(f"it has {len(cells)} cells, and the header has {len(names)}")
    row = build_unique_dict([(name, cell) for name, cell in zip(names, cells, strict=False) if name])
    fields, renamed = canonicalize_fields(row), get_canonical_names(tuple(row))
    if fields.get("chosen") == fields.get("rejected") == "":
        raise ValueError("both responses are empty")
    for group in (["chosen", "rejected"], ["prompt"], ["conversations"]):
        if all(SERIALIZED_MESSAGES.match(fields.get(name, "")) for name in group):
            raise ValueError(f"{group[0]!r} holds messages written as text. Save the pairs as JSON Lines or Parquet")
    return {name: None if not cell and renamed.get(name, name) in PROMPT_FIELDS else cell for name, cell in row.items()}


def build_unique_dict(items: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(items)
    if len(result) < len(items):
        names = [name for name, _ in items]
        raise ValueError(f"the field {max(names, key=names.count)!r} is given twice")
    return result
