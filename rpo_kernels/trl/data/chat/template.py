"""Apply one chat template, with the messages converted to the input format that it requires."""

import json
import re
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from transformers import ProcessorMixin
from transformers.utils.chat_template_utils import render_jinja_template
from trl.chat_template_utils import has_generation_markers

from ..errors import DataError, describe_error
from ..messages import REASONING_KEYS, Message, Options, get_text, is_part_list, make_message
from ..transcripts import Span

# Text that no template renders by itself.
PROBE = "qzjxprobe"
PROBE_USER, PROBE_REPLY = make_message("user", "Question"), make_message("assistant", "Answer")
CONTROL_TOKEN = r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]"
MEDIA_TYPES = ("image", "image_url", "video", "audio")


@dataclass
class InputFormat:
    """List the conversions that a template requires. Each is enabled only if a probe is lost without it."""

    content_parts: bool = False
    inline_reasoning: bool = False
    call_ids: bool = False
    null_content: bool = False
    string_arguments: bool = False
    string_results: bool = False
    wrapped_tools: bool = False
    tool_descriptions: bool = False


class ChatTemplate:
    """Wrap the Jinja template `source`, or with None the template of `processing_class`, which is never modified.

    Attributes:
        separators: the text between a user message and a reply, between a reply and a user message, and after the
            final reply. Empty if the template cannot render a plain conversation.
        stop_tokens: the control tokens after the final reply.
    """

    def __init__(self, processing_class: Any, source: str | None = None, defaults: Options | None = None) -> None:
        self.processing_class, self.source, self.defaults = processing_class, source, defaults or {}
        self.is_processor = isinstance(processing_class, ProcessorMixin)
        self.tokenizer = processing_class.tokenizer if self.is_processor else processing_class
        text = source or getattr(processing_class, "chat_template", None) or ""
        self.text = text.get("default", "") if isinstance(text, dict) else text
        # Templates branch on these strings in a message's content.
        literals = {"<think>", "</think>", *re.findall(rf"{CONTROL_TOKEN}|/\w*think\b", self.text)}
        self.literal_pattern = re.compile("(" + "|".join(map(re.escape, sorted(literals, reverse=True))) + ")")
        self.trailing_header = ""
        self.input_format = InputFormat(content_parts=self.is_processor)
        self.detect_input_format()

        probes = [make_message(role, PROBE) for role in ("user", "assistant") * 2]
        gaps = self.try_render(probes).split(PROBE)
        self.separators = (gaps[1], gaps[2], gaps[4]) if len(gaps) == 5 else ()
        header, _, closing = self.separators or ("", "", "")
        added_tokens = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token in closing]
        self.token_pattern = re.compile("|".join([*map(re.escape, sorted(added_tokens, reverse=True)), CONTROL_TOKEN]))
        tokens = list(self.token_pattern.finditer(closing))
        # A template that ignores `add_generation_prompt` appends the next reply's header to every conversation.
        if len(tokens) > 1 and header.endswith(closing[tokens[1].start() :]):
            self.trailing_header, tokens = closing[tokens[1].start() :], tokens[:1]
        self.stop_tokens = tuple(token[0] for token in tokens)

    def render(self, messages: list[Message], options: Options, add_generation_prompt: bool = False) -> str:
        messages, options = self.convert_messages(messages), self.convert_options(options)
        try:
            text = self.processing_class.apply_chat_template(
                messages, tokenize=False, **options | {"add_generation_prompt": add_generation_prompt}
            )
        except Exception as error:  # A template is a program, and may raise any exception.
            raise DataError(
                f"the chat template cannot render {describe_features(messages, options)}: {describe_error(error)}."
            ) from error
        return text if add_generation_prompt else text.removesuffix(self.trailing_header)

    def find_generation_spans(self, messages: list[Message], options: Options, text: str) -> list[Span]:
        """Return the spans of `text` that the template encloses in `{% generation %}`, if it has that tag."""
        options = self.tokenizer.special_tokens_map | self.convert_options(options)
        if not has_generation_markers(source := options.pop("chat_template", self.text)):
            return []
        output: Any = render_jinja_template(
            [self.convert_messages(messages)], chat_template=source, return_assistant_tokens_mask=True, **options
        )
        (rendered,), (spans,) = output
        return [(start, min(end, len(text))) for start, end in spans] if rendered.startswith(text) else []

    def try_render(self, messages: list[Message], **options: Any) -> str:
        try:
            return self.render(messages, options)
        except DataError:
            return ""

    def detect_input_format(self) -> None:
        def enable_if_required(names: str, messages: list[Message], **options: Any) -> None:
            previous = self.input_format
            if PROBE not in self.try_render(messages, **options):
                self.input_format = replace(previous, **dict.fromkeys(names.split(), True))
                if PROBE not in self.try_render(messages, **options):
                    self.input_format = previous

        def make_calls(*names: str) -> list[Message]:
            calls = [{"type": "function", "function": {"name": name, "arguments": {"key": 1}}} for name in names]
            return [PROBE_USER, make_message("assistant", "") | {"tool_calls": calls}]

        enable_if_required("content_parts", [make_message("user", PROBE)])
        # In non-thinking mode, a template may have closed the reasoning block before the content.
        if "think>" in self.text and "</think>Answer" not in self.try_render([PROBE_USER, PROBE_REPLY]):
            enable_if_required("inline_reasoning", [PROBE_USER, PROBE_REPLY | {"reasoning_content": PROBE}])
        for names in ("call_ids", "string_arguments", "null_content", "null_content string_arguments"):
            enable_if_required(names, make_calls(PROBE))
        enable_if_required("call_ids", [*make_calls("other"), make_message("tool", PROBE)])
        if PROBE in (text := self.try_render([*make_calls(PROBE, "other"), *[make_message("tool", "Result")] * 2])):
            # Without ids, a template that labels each result with its function may use the last call's name for all.
            self.input_format.call_ids |= text.count("other") >= text.count(PROBE) + 2
        text = self.try_render([*make_calls("other"), make_message("tool", {"key": PROBE})])
        self.input_format.string_results = PROBE not in text or f"'{PROBE}'" in text
        schema = {"name": PROBE, "parameters": {"type": "object", "properties": {}}}
        enable_if_required("wrapped_tools", [PROBE_USER], tools=[schema | {"description": "Description"}])
        enable_if_required("tool_descriptions", [PROBE_USER], tools=[schema])

    def convert_messages(self, messages: list[Message]) -> list[Message]:
        if self.input_format.call_ids:
            messages = assign_call_ids(messages)
        return [self.convert_message(message) for message in messages]

    def convert_message(self, message: Message) -> Message:
        required, content = self.input_format, message["content"]
        if len(message) == 2 and isinstance(content, str) and not required.content_parts:
            return message
        message = dict(message)
        if is_part_list(content) and all(part["type"] == "text" for part in content):
            content = content if required.content_parts else get_text(message)
        elif is_part_list(content) and message["role"] != "tool":
            if not self.is_processor and (media := {part["type"] for part in content}.intersection(MEDIA_TYPES)):
                raise DataError(f"a message has a part of type {min(media)!r}, which requires a processor.")
        elif not isinstance(content, str) and (required.string_results or required.content_parts):
            content = json.dumps(content, ensure_ascii=False)
        if reasoning := next((message[key] for key in REASONING_KEYS if message.get(key)), None):
            if required.inline_reasoning and isinstance(content, str):
                content = f"<think>\n{reasoning}\n</think>\n\n{content}"
            else:
                message = dict.fromkeys(REASONING_KEYS, reasoning) | message
        if "tool_calls" in message and required.string_arguments:
            message["tool_calls"] = [serialize_arguments(call) for call in message["tool_calls"]]
        if "tool_calls" in message and required.null_content and not content:
            content = None
        if isinstance(content, str) and required.content_parts:
            content = [{"type": "text", "text": content}]
        return message | {"content": content}

    def convert_options(self, options: Options) -> Options:
        options = self.defaults | options | ({"chat_template": self.source} if self.source else {})
        if "tools" in options and (self.input_format.wrapped_tools or self.input_format.tool_descriptions):
            defaults = {"description": ""} if self.input_format.tool_descriptions else {}
            functions = [defaults | tool.get("function", tool) for tool in options["tools"]]
            options["tools"] = [{"type": "function", "function": function} for function in functions]
        return options


def serialize_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def assign_call_ids(messages: list[Message]) -> list[Message]:
    """Give each call without an `id` a 9-character one, and link results to calls by `name` or else by order."""
    result, call_count = [], 0
    pending: deque[dict[str, Any]] = deque()
    for message in messages:
        if "tool_calls" in message:
            calls = [{"id": f"call{index:05}"} | call for index, call in enumerate(message["tool_calls"], call_count)]
            message, pending, call_count = message | {"tool_calls": calls}, deque(calls), call_count + len(calls)
        elif message["role"] == "tool" and pending and "tool_call_id" not in message:
            call = next((call for call in pending if call["function"]["name"] == message.get("name")), pending[0])
            pending.remove(call)
            message = message | {"tool_call_id": call["id"]}
        result.append(message)
    return result


def describe_features(messages: list[Message], options: Options) -> str:
    """Name the features of a conversation that a template may not support."""
    features = {f"{message['role']} message" for message in messages} - {"user message", "assistant message"}
    if call_count := max((len(message.get("tool_calls", ())) for message in messages), default=0):
        features.add("parallel tool calls" if call_count > 1 else "tool calls")
    if any(key in message for message in messages for key in REASONING_KEYS):
        features.add("reasoning")
    features.update({"tools"} & options.keys())
    return f"a conversation with {', '.join(sorted(features))}" if features else "the conversation"
