"""Lays sequences out as a prefix tree, on the host.

Sorted by their prompts, the sequences list the tree depth first. Each adds to the packed row the tokens that it does
not share with the one before. Those are the queries of its attention segment, and the whole sequence is its keys:

    sequence                    queries
    system prompt-1 chosen      system prompt-1 chosen
    system prompt-1 rejected    rejected
    system prompt-2 chosen      prompt-2 chosen
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Spans(NamedTuple):
    """Where each sequence lies in a flat batch. Only the tokens before `prompt_ends` may be shared."""

    starts: np.ndarray
    prompt_ends: np.ndarray
    ends: np.ndarray


class PrefixTree(NamedTuple):
    """A packed row of N tokens in S segments."""

    origins: np.ndarray  # [N] each token's index in the flat batch
    places: np.ndarray  # for each index of the flat batch, its token's index in the row, or -1
    key_index: np.ndarray  # each segment's keys in turn, as indices into the row
    query_lengths: np.ndarray  # [S]
    key_lengths: np.ndarray  # [S]


def prefix_tree(input_ids: np.ndarray, position_ids: np.ndarray, spans: Spans) -> PrefixTree:
    """Build the tree from flat `input_ids` and `position_ids`. Two tokens are the same if they agree in both."""
    tokens = input_ids.astype(np.int64) << 32 | position_ids.astype(np.uint32)
    prompts = [tokens[start:end].tobytes() for start, end in zip(spans.starts, spans.prompt_ends, strict=True)]
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    starts, prompt_ends, ends = (part[order] for part in spans)
    lengths = ends - starts
    shared = _count_shared_tokens(tokens, starts, prompt_ends - starts)

    # Each of these has an entry for every token of every sequence.
    origins = ranges(starts, lengths)
    is_new = origins >= (starts + shared).repeat(lengths)
    first_copy = np.arange(len(origins)) - np.where(is_new, 0, np.roll(lengths, 1).repeat(lengths))
    while not is_new[first_copy].all():  # The sequence before may itself share the token.
        first_copy = first_copy[first_copy]
    key_index = (is_new.cumsum() - 1)[first_copy]

    places = np.full(len(tokens), -1)
    places[origins] = key_index
    has_queries = shared < lengths
    return PrefixTree(
        origins[is_new],
        places,
        key_index[has_queries.repeat(lengths)],
        (lengths - shared)[has_queries],
        lengths[has_queries],
    )


def _count_shared_tokens(tokens: np.ndarray, starts: np.ndarray, prompt_lengths: np.ndarray) -> np.ndarray:
    """Return the length of each prompt's common prefix with the previous one."""
    shared = np.zeros_like(starts)
    shared[1:] = np.minimum(prompt_lengths[1:], prompt_lengths[:-1])
    sequences, steps = np.arange(len(starts)).repeat(shared), ranges(np.zeros_like(shared), shared)
    differs = tokens[starts[sequences] + steps] != tokens[starts[sequences - 1] + steps]
    np.minimum.at(shared, sequences[differs], steps[differs])
    return shared


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, start + length)` for each pair of `starts` and `lengths`."""
    return np.arange(lengths.sum()) + (starts - (lengths.cumsum() - lengths)).repeat(lengths)
