"""Read the unpaired rows of SFT and KTO, and the prompts of GRPO and RLOO."""

from typing import Any, NamedTuple

from .errors import DataError
from .layouts import PairReader, convert_text_to_chat
from .messages import Message, Row, expand_image_placeholders, make_message, read_messages
from .prompts import add_system_message, read_system
from .transcripts import is_templated

CONVERSATION_FIELDS = ("messages", "conversations")


class Example(NamedTuple):
    """Hold a prompt and its responses, all as text or all as messages. A whole conversation has an empty prompt."""

    prompt: Any
    responses: list[Any]


def read_example(row: Row, reader: PairReader) -> Example:
    """Read `prompt` and `completion`, or else a whole conversation."""
    prompt, completion = row.get("prompt"), row.get("completion")
    if prompt is None or completion is None:
        return Example([], [read_conversation(row)])
    if isinstance(prompt, str) and isinstance(completion, str):
        if not reader.as_chat or is_templated(prompt, completion, reader.model_markers):
            return Example(prompt, [completion])
        prompt, (completion,) = convert_text_to_chat(prompt, [completion])
    prompt = [make_message("user", prompt)] if isinstance(prompt, str) else read_messages(prompt, "prompt")
    completion = [make_message("assistant", completion)] if isinstance(completion, str) else completion
    return Example(complete_messages(prompt, row) if prompt else [], [read_messages(completion, "completion")])


def read_labeled_example(row: Row, reader: PairReader) -> Example:
    """Read a KTO row, in which the completion of a whole conversation is what follows its last user message."""
    example = read_example(row, reader)
    if example.prompt != []:
        return example
    (messages,) = example.responses
    start = max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    if not 0 < start < len(messages):
        raise DataError("its conversation must have a user message, and an assistant message after the last one.")
    return Example(messages[:start], [messages[start:]])


def read_generation_prompt(row: Row) -> list[Message] | None:
    """Return the messages of a GRPO or RLOO row, or None if its prompt is text or comes from an environment."""
    if isinstance(row.get("prompt"), list):
        if not row["prompt"]:
            raise DataError("'prompt' is an empty list.")
        return complete_messages(read_messages(row["prompt"], "prompt"), row)
    if "prompt" in row or not any(row.get(name) for name in CONVERSATION_FIELDS):
        return None
    messages = read_conversation(row)
    if messages[-1]["role"] == "assistant":
        raise DataError("it has no 'prompt', and its conversation ends with an assistant message. Remove that message.")
    return messages


def read_conversation(row: Row) -> list[Message]:
    if (name := next((name for name in CONVERSATION_FIELDS if row.get(name)), None)) is None:
        present = [name for name, value in row.items() if value is not None]
        raise DataError(f"it needs 'prompt' and 'completion', or a conversation in 'messages', and has {present}.")
    return complete_messages(read_messages(row[name], name), row)


def complete_messages(messages: list[Message], row: Row) -> list[Message]:
    return expand_image_placeholders(add_system_message(messages, read_system(row)), row)
