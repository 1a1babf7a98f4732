"""Convert a row in any supported layout to one prompt and two responses. No row depends on another."""

import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from trl.data_utils import common_prefix_length

from .errors import DataError
from .messages import (
    TEMPLATE_FIELDS,
    Message,
    Row,
    expand_image_placeholders,
    get_text,
    has_role,
    make_message,
    normalize_name,
    read_messages,
)
from .prompts import PROMPT_FIELDS, QUESTION_FIELDS, PromptFields
from .transcripts import (
    HEADINGS,
    SPEAKERS,
    TEMPLATES,
    Markers,
    detect_prompt_markers,
    find_marked_reply,
    find_unmarked_reply,
    get_common_prefix,
    is_templated,
    split_transcript,
)

RESPONSE_FIELDS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
)
LAYOUT_FIELDS = (*PROMPT_FIELDS, *(name for names in RESPONSE_FIELDS for name in names))
REFERENCE_FIELDS = ("ref_chosen_logps", "ref_rejected_logps")
ID_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
KNOWN_FIELDS = (*LAYOUT_FIELDS, *REFERENCE_FIELDS, *TEMPLATE_FIELDS, "context")


class Pair(NamedTuple):
    """Hold three strings or three lists of messages.

    `prompt` is None if both texts start with it and no known marker delimits it.
    """

    prompt: Any
    chosen: Any
    rejected: Any

    @property
    def is_chat(self) -> bool:
        return isinstance(self.chosen, list)

    def extract_prompt(self) -> "Pair":
        if self.prompt is not None:
            return self
        start = find_unmarked_reply(self.chosen, self.rejected)
        return Pair(self.chosen[:start], self.chosen[start:], self.rejected[start:])


@dataclass(frozen=True)
class PairReader:
    """Read pairs. `model_markers` are those of the chat template in use."""

    as_chat: bool | None = None
    model_markers: tuple[Markers, ...] = ()

    @property
    def markers(self) -> tuple[Markers, ...]:
        return (*TEMPLATES, *self.model_markers, *SPEAKERS, *HEADINGS)

    def read_pair(self, row: Row) -> Pair:
        responses, fields = read_responses(row), PromptFields.from_row(row)
        chosen, rejected = responses.values()
        if isinstance(chosen, str) and isinstance(rejected, str) and not isinstance(fields.prompt, list):
            pair = self.read_text_pair(row, fields, chosen, rejected)
        else:
            pair = read_chat_pair(fields, responses)
            is_answered = isinstance(fields.prompt, list) and pair.prompt[-1]["role"] == "assistant"
            is_continued = pair.chosen[0]["role"] != "assistant" and pair.chosen[0] not in pair.prompt
            if is_answered and not row.get("prompt") and not is_continued:
                raise DataError("its conversation ends with a reply that is neither of the two responses. Remove it.")
        return pair._replace(prompt=expand_image_placeholders(pair.prompt, row)) if pair.is_chat else pair

    def read_text_pair(self, row: Row, fields: PromptFields, chosen: str, rejected: str) -> Pair:
        prompt = fields.prompt
        if not prompt and (start := find_marked_reply(chosen, rejected, self.markers)):
            prompt, chosen, rejected = chosen[:start], chosen[start:], rejected[start:]
        elif prompt is None:
            self.validate_implicit_prompt(row, get_common_prefix(chosen, rejected))
            return Pair(None, fields.complete_text(chosen), fields.complete_text(rejected))
        elif repeats_prompt(prompt, chosen, rejected):
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]

        if not self.as_chat or is_templated(prompt, chosen, self.model_markers):
            return Pair(fields.complete_text(prompt), chosen, rejected)
        messages, responses = convert_text_to_chat(prompt, [chosen, rejected])
        return Pair(fields.complete_chat(messages), *responses)

    def validate_implicit_prompt(self, row: Row, prefix: str) -> None:
        """Accept the responses' common `prefix` as the prompt only if no field of `row` could be the prompt."""
        if any(name in row for name in (*QUESTION_FIELDS, "input")):
            raise DataError("its prompt is missing or null.")
        for name, value in row.items():
            if name not in LAYOUT_FIELDS and isinstance(value, str) and is_prose(value) and value not in prefix:
                raise DataError(
                    f"it has no field 'prompt'. If {name!r} is the prompt, rename it, and otherwise remove it."
                )
        if not prefix:
            raise DataError(f"it needs a field 'prompt', or responses that both start with it, and has {list(row)}.")
        if self.as_chat:
            raise DataError("it needs a field 'prompt' for as_chat=True to convert its text to messages.")


def convert_text_to_chat(prompt: str, responses: list[str]) -> tuple[list[Message], list[list[Message]]]:
    if not (speakers := detect_prompt_markers(prompt, SPEAKERS)):
        return [make_message("user", prompt)], [[make_message("assistant", text)] for text in responses]
    end = speakers.find_context(prompt)[-1][1]
    messages = [
        item for item in split_transcript(prompt[:end], speakers, "system") if item != make_message("system", "")
    ]
    return messages[:-1], [split_transcript(prompt[end:] + text, speakers, "assistant") for text in responses]


def is_prose(text: str) -> bool:
    """Distinguish a possible prompt from an id or a label."""
    return len(text.split()) > 2 or text.endswith("?") or (len(text) > 5 and not text.isascii())


def repeats_prompt(prompt: str, chosen: str, rejected: str) -> bool:
    """Return whether both responses start with the prompt. A one-word prompt, such as "Hi", may be a coincidence."""
    is_prefix = chosen.startswith(prompt) and rejected.startswith(prompt) and chosen != prompt
    return is_prefix and (len(prompt.split()) > 1 or is_prose(prompt) or is_templated(prompt, "", ()))


def is_tokenized(row: Row) -> bool:
    """Return whether the row has only token ids. Ids beside text may come from another tokenizer."""
    return row.get("chosen") is None and all(row.get(name) is not None for name in ID_COLUMNS)


@lru_cache(maxsize=256)
def get_canonical_names(names: tuple[str, ...]) -> dict[str, str]:
    """Map each known field that is spelled differently, such as "System prompt", to its canonical name."""
    canonical = {name: normalize_name(name) for name in names}
    renamed = {old: new for old, new in canonical.items() if new in KNOWN_FIELDS and new not in names}
    if len(set(renamed.values())) < len(renamed):
        raise DataError(f"two of the fields {list(renamed)} differ only in case or spacing. Keep one of them.")
    return renamed


def canonicalize_fields(row: Row) -> Row:
    renamed = get_canonical_names(tuple(row))
    return {renamed.get(name, name): value for name, value in row.items()} if renamed else row


def has_response_fields(names: Collection[str]) -> bool:
    fields = canonicalize_fields(dict.fromkeys(names))
    return any(all(name in fields for name in required) for required in (*RESPONSE_FIELDS, ID_COLUMNS))


def read_responses(row: Row) -> dict[str, Any]:
    """Return the chosen and the rejected response under the row's field names."""
    for names in RESPONSE_FIELDS:
        if any(row.get(name) is not None for name in names):
            for name in names:
                if row.get(name) is None:
                    raise DataError(f"{name!r} is missing or null.")
            return {name: row[name] for name in names}
    present = [name for name, value in row.items() if value is not None]
    raise DataError(f"it needs the fields 'chosen' and 'rejected', and has {present}.")


def read_chat_pair(fields: PromptFields, responses: dict[str, Any]) -> Pair:
    chosen, rejected = (read_response(value, name) for name, value in responses.items())
    prompt = remove_response(fields.prompt, chosen, rejected)
    chosen, rejected = align_repeated_prompt(prompt, chosen, rejected)
    start = count_shared_messages(chosen, rejected)
    if isinstance(prompt, list) and prompt:
        prompt, start = merge_shared_messages(prompt, chosen[:start])
    elif has_role(chosen[:start], "user"):
        if prompt and not is_in_conversation(prompt, chosen[:start]):
            raise DataError(f"the responses are whole conversations that lack the prompt {reprlib.repr(prompt)}.")
        prompt = chosen[:start]
    elif isinstance(prompt, str) and "user" not in (chosen[start]["role"], rejected[start]["role"]):
        start = start if chosen[0]["role"] == "system" else 0
        prompt = [*chosen[:start], make_message("user", prompt)]
    else:
        raise DataError("it needs a field 'prompt', or two conversations that start with the same user message.")
    return Pair(fields.complete_chat(prompt), chosen[start:], rejected[start:])


def read_response(value: Any, field: str) -> list[Message]:
    messages = [make_message("assistant", value)] if isinstance(value, str) else read_messages(value, field)
    if not has_role(messages, "assistant"):
        raise DataError(f"{field!r} has no message with the role 'assistant'.")
    return messages


def remove_response(prompt: Any, *responses: list[Message]) -> Any:
    """Remove a response from the end of `prompt`, as in UltraFeedback's `messages`."""
    for response in responses:
        if isinstance(prompt, list) and prompt[-len(response) :] == response:
            return prompt[: -len(response)] or None
    return prompt


def align_repeated_prompt(prompt: Any, *responses: list[Message]) -> list[list[Message]]:
    """Make both responses start with the prompt if one does."""
    messages = prompt if isinstance(prompt, list) else [make_message("user", prompt)]
    is_repeated = any(response[: len(messages)] == messages for response in responses)
    return [messages + item if is_repeated and item[0]["role"] == "assistant" else item for item in responses]


def count_shared_messages(chosen: list[Message], rejected: list[Message]) -> int:
    """Count the leading messages that both conversations share, up to either's last reply."""
    last_replies = (
        max(index for index, message in enumerate(messages) if message["role"] == "assistant")
        for messages in (chosen, rejected)
    )
    return min(common_prefix_length(chosen, rejected), *last_replies)  # type: ignore[arg-type]


def merge_shared_messages(prompt: list[Message], shared: list[Message]) -> tuple[list[Message], int]:
    """Return the whole prompt, and how many of the responses' `shared` leading messages belong to it."""
    if shared and shared[0]["role"] == "system" and prompt[0]["role"] != "system":
        prompt = [shared[0], *prompt]
    if shared[: len(prompt)] == prompt:
        return prompt, len(prompt)
    for count in range(min(len(prompt), len(shared)), 0, -1):
        if prompt[-count] == shared[0] and prompt[-count:] == shared[:count] and has_role(shared[:count], "user"):
            return prompt, count
    if shared[-len(prompt) :] == prompt:
        return shared, len(shared)
    if shared and shared[0]["role"] in ("system", "user") and prompt[-1]["role"] == "user":
        raise DataError("the responses are whole conversations that start differently from the prompt.")
    return prompt, 0


def is_in_conversation(prompt: str, messages: list[Message]) -> bool:
    """Return whether `prompt` is part of one message, or a transcript of all user messages."""
    expected, texts = "".join(prompt.split()), ["".join(get_text(message).split()) for message in messages]
    questions = [text for text, message in zip(texts, messages, strict=True) if message["role"] == "user"]
    return any(expected in text for text in texts) or all(text in expected for text in questions)
