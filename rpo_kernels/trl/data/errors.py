"""Define `DataError`, and add the source and the row number to its message."""

from collections.abc import Iterator
from contextlib import contextmanager

from datasets.exceptions import DatasetGenerationError


class DataError(ValueError):
    """Report invalid or ambiguous data. The message names the row and the cause."""


class MissingSplitError(DataError):
    """Report that a source has no split of the requested name."""


@contextmanager
def locate_errors(source: str, index: int, unit: str = "pair") -> Iterator[None]:
    """Prefix a `DataError` with `source` and the 1-based number of the row at `index`."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{source}, {unit} {index + 1}: {error}") from None


@contextmanager
def convert_read_errors(source: str) -> Iterator[None]:
    """Convert any exception to a one-line `DataError`. Parsers, codecs and HTTP clients share no base class."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, DatasetGenerationError) and error.__cause__ else error
        if isinstance(cause, DataError):
            raise cause from None
        if isinstance(cause, UnicodeDecodeError):
            raise DataError(f"{source} cannot be read: it is not UTF-8 text. Save it as UTF-8.") from None
        raise DataError(f"{source} cannot be read: {describe_error(cause)}.") from cause


def describe_error(error: BaseException) -> str:
    message = " ".join(str(error).split()).rstrip(".")[:400]
    return message if type(error) is ValueError else f"{type(error).__name__}: {message}"
