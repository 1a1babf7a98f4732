"""Load rows from files in any supported layout, and convert them to the tokens that a trainer scores."""

from .collator import PairCollator
from .columns import materialize_stream
from .errors import DataError, MissingSplitError
from .generation import PromptTokenizer
from .loading import load_pairs, load_rows
from .preparation import TOKEN_COLUMNS, prepare_pairs
from .preprocessor import Preprocessor, extend_signature_columns, make_collator_property
from .sharegpt import convert_sharegpt_arguments
from .sources import is_file
from .truncation import Truncation

__all__ = [
    "TOKEN_COLUMNS",
    "DataError",
    "MissingSplitError",
    "PairCollator",
    "Preprocessor",
    "PromptTokenizer",
    "Truncation",
    "convert_sharegpt_arguments",
    "extend_signature_columns",
    "is_file",
    "load_pairs",
    "load_rows",
    "make_collator_property",
    "materialize_stream",
    "prepare_pairs",
]
