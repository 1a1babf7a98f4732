"""Assemble a prompt from the fields of a row, so that no part is lost or duplicated."""

import re
import reprlib
from typing import Any, NamedTuple

from .errors import DataError
from .json_values import parse_json
from .messages import Message, Row, get_text, make_message, read_messages

QUESTION_FIELDS = ("prompt", "conversations", "instruction", "question", "query")
SYSTEM_FIELDS = ("system", "system_prompt")
PROMPT_FIELDS = (*QUESTION_FIELDS, "input", "messages", *SYSTEM_FIELDS, "history")
# A shorter string can be a substring of another by chance.
MIN_DUPLICATE_LENGTH = 12


class PromptFields(NamedTuple):
    prompt: Any  # text, a list of messages or None
    system: str
    history: list[Message]

    @classmethod
    def from_row(cls, row: Row) -> "PromptFields":
        prompt = read_prompt(row)
        history = read_history(row["history"]) if row.get("history") else []
        return cls(prompt, read_system(row), merge_history(history, read_preceding_messages(prompt, row)))

    def complete_text(self, prompt: str) -> str:
        """Prepend the system text and the history as paragraphs."""
        history = [get_text(message) for message in self.history]
        if all(contains_text(prompt, text) for text in history):
            history = []
        system = [self.system] if self.system and not contains_text(prompt, self.system) else []
        if system and self.system.startswith("<|") and prompt.startswith("<|"):  # Both are template output.
            return self.system + "\n\n".join([*history, prompt])
        return "\n\n".join([*system, *history, prompt])

    def complete_chat(self, messages: list[Message]) -> list[Message]:
        return add_system_message(merge_history(self.history, messages), self.system)


def read_system(row: Row) -> str:
    texts = {read_text(row[name], name) for name in SYSTEM_FIELDS if row.get(name)}
    if len(texts) > 1:
        raise DataError("'system' and 'system_prompt' differ. Keep one of them.")
    return "".join(texts)


def add_system_message(messages: list[Message], system: str) -> list[Message]:
    if not system:
        return messages
    first_text = get_text(messages[0])
    if messages[0]["role"] != "system":
        # Data for models without a system role has the system text as the first paragraph of the user message.
        return messages if first_text.startswith(system.strip() + "\n") else [make_message("system", system), *messages]
    if not first_text:
        return [make_message("system", system), *messages[1:]]
    if not contains_text(first_text, system):
        raise DataError("the field 'system' differs from the conversation's system message. Keep one of them.")
    return messages


def merge_history(history: list[Message], messages: list[Message]) -> list[Message]:
    """Insert `history` after the system message of `messages`, unless it is already there."""
    if not (history and messages):
        return history or messages
    start = int(messages[0]["role"] == "system" and history[0]["role"] != "system")
    if messages[start : start + len(history)] == history:
        return messages
    return [*messages[:start], *history, *messages[start:]]


def read_prompt(row: Row) -> str | list[Message] | None:
    names = [name for name in (*QUESTION_FIELDS, "input", "messages") if row.get(name) not in (None, "", [])]
    if not names:
        return "" if any(row.get(name) == "" for name in (*QUESTION_FIELDS, "input")) else None
    values = {name: read_question(row[name], name) for name in names if name in QUESTION_FIELDS or name == names[0]}
    name = next((name for name, value in values.items() if isinstance(value, list)), names[0])
    prompt = values.pop(name)
    for other_name, value in values.items():
        if not any(join_text(value).strip() in text for text in (join_text(prompt), *get_response_questions(row))):
            raise DataError(f"{name!r} and {other_name!r} hold different prompts. Remove or rename one of them.")
    if name != "prompt" and (context := row.get("context")):
        for passage in context if isinstance(context, list) else [context]:
            prompt = append_input(prompt, read_text(passage, "context"), may_be_duplicate=True)
    if name == "input" or "input" not in names:
        return prompt
    return append_input(prompt, read_text(row["input"], "input"), may_be_duplicate=name != "instruction")


def get_response_questions(row: Row) -> list[str]:
    """Return the user messages of `chosen`, any of which `prompt` or `question` may repeat."""
    messages = read_messages(row["chosen"], "chosen") if isinstance(row.get("chosen"), list) else []
    return [get_text(message) for message in messages if message["role"] == "user"]


def read_preceding_messages(prompt: Any, row: Row) -> list[Message]:
    """Return the part of `messages` that precedes a prompt from another field."""
    if not (prompt and row.get("messages") and isinstance(row["messages"], list)):
        return []
    messages = read_messages(row["messages"], "messages")
    if isinstance(row.get("chosen"), list):
        chosen = read_messages(row["chosen"], "chosen")
        if chosen and chosen[0]["role"] != "assistant" and messages[0] in chosen:  # The responses are conversations.
            return []
    expected = [get_text(item).strip() for item in (prompt if isinstance(prompt, list) else [make_message("", prompt)])]
    texts = [get_text(message).strip() for message in messages]
    for start in reversed(range(len(texts))):
        if texts[start] == expected[0] and texts[start : start + len(expected)] == expected:
            return messages[:start]
    responses = [join_text(read_question(row.get(name) or "", name)).strip() for name in ("chosen", "rejected")]
    is_response = any(response.startswith(texts[-1]) for response in responses)
    if len(messages) > 1 and is_response and contains_text(join_text(prompt), texts[-2]):
        messages = messages[:-1]
    if messages[-1]["role"] != "user":
        return messages
    if contains_text(join_text(prompt), get_text(messages[-1])):  # The prompt is formatted.
        return messages[:-1]
    raise DataError("'messages' ends with a user message that differs from the prompt. Remove or rename one of them.")


def append_input(prompt: str | list[Message], text: str, may_be_duplicate: bool) -> str | list[Message]:
    """Append `text` on a new line. With `may_be_duplicate`, skip it if the prompt contains it."""
    if text == prompt or (may_be_duplicate and contains_text(join_text(prompt), text)):
        return prompt
    if isinstance(prompt, str):
        return f"{prompt}\n{text}"
    if prompt[-1]["role"] != "user" or not isinstance(prompt[-1]["content"], str):
        raise DataError("'input' or 'context' cannot be appended, because the prompt does not end with a user's text.")
    return [*prompt[:-1], prompt[-1] | {"content": f"{prompt[-1]['content']}\n{text}"}]


def read_question(value: Any, field: str) -> str | list[Message]:
    if isinstance(value, dict) and "messages" in value:  # OpenAI's preference files
        value = value["messages"]
    return value if isinstance(value, str) else read_messages(value, field)


def read_history(value: Any) -> list[Message]:
    """Read Alpaca's [question, answer] lists, or messages."""
    history = parse_json(value, "'history'")
    messages: list[Message] = []
    for entry in history if isinstance(history, list) else [history]:
        if isinstance(entry, list) and len(entry) == 2:
            messages += map(make_message, ("user", "assistant"), (read_text(text, "history") for text in entry))
        elif isinstance(entry, dict):
            messages += read_messages(entry, "history")
        else:
            raise DataError(f"'history' must hold [question, answer] lists or messages, not {reprlib.repr(entry)}.")
    return messages


def read_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise DataError(f"{field!r} must be text, not {reprlib.repr(value)}.")
    return value


def join_text(prompt: str | list[Message]) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(map(get_text, prompt))


def contains_text(text: str, part: str) -> bool:
    """Return whether `text` contains `part`. A short `part` must fill a line, or the space between two markers."""
    part = part.strip()
    if part not in text or len(part) >= MIN_DUPLICATE_LENGTH:
        return part in text
    return re.search(rf"(^|[>\]]|: )\s*{re.escape(part)}\s*($|[<\[])", text, re.MULTILINE) is not None
