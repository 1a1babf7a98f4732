"""Compares `model_logprobs` with each transformers model type's own logits, padded and packed.

    python -m benchmarks.tools.model_sweep [--vision-language] [model_type ...]

Exits with 1 if any type gives a wrong result, or fails with anything but `UnsupportedModelError`.
"""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import resource
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.hf.sweep import Outcome, check_type


def _check_in_subprocess(model_type: str, memory_gib: int) -> Outcome:
    """Check `model_type` under a memory limit, since a config that did not shrink can ask for any amount."""
    limit = (resource.RLIMIT_DATA, (memory_gib * 2**30,) * 2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), resource.setrlimit, limit) as pool:
        try:
            return pool.submit(check_type, model_type).result()
        except BrokenProcessPool:
            return Outcome("CRASHED", note="the process died")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", help="default: all causal types")
    parser.add_argument("--vision-language", action="store_true", help="the other image-text-to-text types, on text")
    parser.add_argument("--memory-gib", type=int, default=4, help="limit for each model")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # thread pools do not survive a fork

    causal = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    vision = set(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES) - causal
    counts: Counter[str] = Counter()
    for model_type in arguments.model_types or sorted(vision if arguments.vision_language else causal):
        verdict, head, packed, note = _check_in_subprocess(model_type, arguments.memory_gib)
        counts[verdict] += 1
        path = "" if not head else "packed" if packed else "padded"
        if verdict == "matches":
            counts.update([f"{head} head", path])
        print(f"{model_type:28} {verdict:10} {head:9} {path:7} {note}", flush=True)
    print(f"\ntorch {torch.__version__}, transformers {transformers.__version__}")
    print(", ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    return int(bool(counts["WRONG"] or counts["CRASHED"]))


if __name__ == "__main__":
    sys.exit(main())
