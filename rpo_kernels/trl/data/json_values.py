"""Parse and validate JSON values."""

import json
from typing import Any

from .errors import DataError

MAX_DEPTH = 64
DEPTH_MESSAGE = f"the nesting depth of lists and objects exceeds the limit of {MAX_DEPTH}."


def validate_value(value: Any) -> None:
    """Raise `DataError` if `value` is nested deeper than `MAX_DEPTH` or contains an unpaired surrogate."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        children: list[Any] = []
        for item in level:
            if isinstance(item, dict | list):
                children += item.values() if isinstance(item, dict) else item
            elif isinstance(item, str) and not item.isascii():
                try:
                    item.encode()
                except UnicodeEncodeError as error:
                    raise DataError(f"the text has the unpaired surrogate {item[error.start]!r}.") from None
        if not (level := children):
            return
    raise DataError(DEPTH_MESSAGE)


def parse_json(value: Any, description: str, keep_invalid: bool = False) -> Any:
    """Parse `value` if it is a string. With `keep_invalid`, return a string that is not JSON unchanged."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except RecursionError:
        raise DataError(DEPTH_MESSAGE) from None
    except ValueError as error:
        if keep_invalid:
            return value
        raise DataError(f"{description} is not JSON: {error}.") from None
    validate_value(parsed)
    return parsed
