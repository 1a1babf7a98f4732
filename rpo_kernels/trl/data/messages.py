"""Normalize chat messages, tool calls and template options from the formats in which they are published."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from .errors import DataError
from .json_values import parse_json

Message = dict[str, Any]
Row = Mapping[str, Any]
Options = dict[str, Any]  # keyword arguments of `apply_chat_template`

ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    "system": "system",
}
SHAREGPT_KEYS = {"from": "role", "value": "content"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TEMPLATE_FIELDS = ("tools", "chat_template_kwargs")
IMAGE_PLACEHOLDER = "<image>"


def normalize_name(name: str) -> str:
    """Convert a field name such as "System prompt" to `system_prompt`."""
    return "_".join(name.lower().split())


def make_message(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def read_messages(value: Any, field: str) -> list[Message]:
    """Normalize one message or a list of messages, with `role` and `content` or ShareGPT's `from` and `value`."""
    if not isinstance(value, list | dict):
        raise DataError(f"{field!r} must be text or a list of messages, not {reprlib.repr(value)}.")
    return [read_message(item, field) for item in (value if isinstance(value, list) else [value])]


def read_message(value: Any, field: str) -> Message:
    if not isinstance(value, dict) or not isinstance(value.get("role") or value.get("from"), str):
        raise DataError(f"{field!r} holds {reprlib.repr(value)}, which is not a message with 'role' and 'content'.")
    message: dict[Any, Any] = {SHAREGPT_KEYS.get(key, key): item for key, item in value.items() if item is not None}
    role = message["role"] = ROLES.get(message["role"].strip().lower(), message["role"])
    if not (role.isascii() and role.isidentifier()):  # Templates define further roles, such as "developer".
        raise DataError(f"{field!r} has a message with the role {role!r}, where 'user' or 'assistant' is expected.")
    if "tool_responses" in message:
        raise DataError(f"{field!r} has a message with 'tool_responses'. Write each as a message with the role 'tool'.")
    if role == "function_call":
        message |= {"role": "assistant", "content": "", "tool_calls": message.get("content")}
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        message["tool_calls"] = read_tool_calls(calls, field)
    if calls or any(key in message for key in REASONING_KEYS):
        message.setdefault("content", "")
    content = message.get("content")
    if not (isinstance(content, str) or is_part_list(content) or (role == "tool" and content is not None)):
        raise DataError(f"the content of the {role} message in {field!r} must be text, not {reprlib.repr(content)}.")
    return message


def read_tool_calls(value: Any, field: str) -> list[dict[str, Any]]:
    """Return calls in the form `{"function": {"name": ..., "arguments": ...}}`, with JSON `arguments` parsed."""
    parsed, calls = parse_json(value, f"the tool call in {field!r}"), []
    for call in parsed if isinstance(parsed, list) else [parsed]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise DataError(f"{field!r} has the tool call {reprlib.repr(call)}, which has no 'name'.")
        if "function" not in call:
            function = {key: item for key, item in call.items() if key not in ("id", "type")}
            call = {"type": "function"} | {key: item for key, item in call.items() if key == "id"}
        key = "parameters" if "arguments" not in function and "parameters" in function else "arguments"
        # A rejected response may be a call with malformed JSON, which stays a string.
        arguments = parse_json(function.get(key) or {}, "'arguments'", keep_invalid=True)
        function = {name: item for name, item in function.items() if name != key} | {"arguments": arguments}
        calls.append(call | {"function": function})
    return calls


def read_template_options(row: Row) -> Options:
    options = parse_json(row.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")
    if not isinstance(options, dict):
        raise DataError(f"'chat_template_kwargs' must be an object with fields, not {reprlib.repr(options)}.")
    options = {name: value for name, value in options.items() if value is not None}
    tools = parse_json(options.pop("tools", None) or get_tools(row), "'tools'")
    if not tools:  # Some templates render a tool section for an empty list.
        return options
    tools = [parse_json(tool, "'tools'") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) and isinstance(tool.get("function", tool), dict) for tool in tools):
        raise DataError(f"'tools' must be a list of JSON schemas, not {reprlib.repr(tools)}.")
    return options | {"tools": tools}


def get_tools(row: Row) -> Any:
    """Return the row's tool list, which OpenAI's preference files store in `input`."""
    return row.get("tools") or (row["input"].get("tools") if isinstance(row.get("input"), dict) else None) or None


def is_part_list(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def get_text(message: Message) -> str:
    content = message["content"]
    return "".join(part.get("text") or "" for part in content) if is_part_list(content) else str(content)


def has_role(messages: list[Message], role: str) -> bool:
    return any(message["role"] == role for message in messages)


def expand_image_placeholders(messages: list[Message], row: Row) -> list[Message]:
    """Replace each `<image>` in the user's text with an image part, if `row` has images."""
    image_count = len(row.get("images") or ()) or int(row.get("image") is not None)
    if not image_count:
        return messages
    texts = [get_text(message) for message in messages if message["role"] == "user"]
    if not (placeholder_count := sum(text.count(IMAGE_PLACEHOLDER) for text in texts)):
        return messages
    if placeholder_count != image_count:
        raise DataError(f"the text has {placeholder_count} {IMAGE_PLACEHOLDER} placeholders for {image_count} images.")

    def expand_message(message: Message) -> Message:
        # The chat template renders its own separator after an image, and any existing image part is a duplicate.
        parts = [
            {"type": "image"} if text.startswith(IMAGE_PLACEHOLDER) else {"type": "text", "text": text}
            for text in re.split(f"({IMAGE_PLACEHOLDER}\n?)", get_text(message))
            if text
        ]
        return message | {"content": parts}

    return [expand_message(message) if message["role"] == "user" else message for message in messages]
