"""Resolve files, directories and Hub data sets to the rows of a split."""

from .files import DataFile
from .selection import Selection, is_file, select_rows

__all__ = ["DataFile", "Selection", "is_file", "select_rows"]
