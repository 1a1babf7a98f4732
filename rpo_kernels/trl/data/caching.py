"""Compute cache keys. `datasets` hashes an installed function by name, so its keys would survive a code change."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import transformers
import trl
from datasets.fingerprint import Hasher


def compute_fingerprint(*inputs: Any) -> str:
    """Hash `inputs` together with the code that processes them."""
    return Hasher.hash((hash_package(), trl.__version__, transformers.__version__, inputs))


@cache
def hash_package() -> str:
    return Hasher.hash([hash_file(path) for path in sorted(Path(__file__).parent.rglob("*.py"))])


def hash_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
