"""Normalize and verify rows with images before TRL's vision collators tokenize them."""

from copy import copy
from typing import Any

from .chat import Scoring
from .columns import restore_row
from .errors import DataError
from .examples import Example, read_example, read_labeled_example
from .layouts import LAYOUT_FIELDS, canonicalize_fields, has_response_fields
from .mapping import TEXT_FIELDS, NoticeLog
from .messages import Row, is_part_list, read_template_options
from .preparation import read_pair_example
from .tokens import ExampleTokenizer


class VisionCollator:
    """Wrap one of TRL's vision collators, which score every token of a response."""

    def __init__(self, collator: Any, as_chat: bool | None, notice_log: NoticeLog) -> None:
        self.collator, self.notice_log = collator, notice_log
        self.is_sft = hasattr(collator, "completion_only_loss")
        self.processor, self.chat_template = collator.processor, getattr(collator, "chat_template", None)
        self.set_as_chat(as_chat)

    def set_as_chat(self, as_chat: bool | None) -> None:
        self.tokenizer = ExampleTokenizer(self.processor, as_chat, self.chat_template)

    def __call__(self, rows: list[Row]) -> dict[str, Any]:
        examples, collator = list(map(self.convert_row, rows)), self.collator
        if "messages" in examples[0]:  # TRL renders these rows together, with the collator's template.
            sources = [example["chat_template_kwargs"].pop("chat_template", None) for example in examples]
            collator = copy(collator)
            collator.chat_template = max(filter(None, sources), key=len, default=None)
        return collator(examples)

    def convert_row(self, source_row: Row) -> dict[str, Any]:
        row = canonicalize_fields(restore_row(source_row, None, TEXT_FIELDS))
        if self.is_sft and not any(row.get(name) for name in ("completion", "messages", "conversations")):
            return dict(row)
        names, example = self.read_row(row)
        converted = {name: value for name, value in row.items() if name not in LAYOUT_FIELDS}
        if isinstance(example.prompt, list):
            example, options = self.convert_chat(example, row)
            converted |= {"tools": options.pop("tools", None), "chat_template_kwargs": options}
        return (
            converted
            | dict(zip(names, example.responses, strict=True))
            | ({} if names == ("messages",) else {"prompt": example.prompt})
        )

    def read_row(self, row: Row) -> tuple[tuple[str, ...], Example]:
        """Return the names of the columns for the row's responses, and its example."""
        if not self.is_sft and has_response_fields(row):
            return ("chosen", "rejected"), read_pair_example(self.tokenizer, row)
        example = (read_example if self.is_sft else read_labeled_example)(row, self.tokenizer.reader)
        self.tokenizer.validate_separator(example)
        return ("messages",) if example.prompt == [] else ("completion",), example

    def convert_chat(self, example: Example, row: Row) -> tuple[Example, dict[str, Any]]:
        renderer, options = self.tokenizer.renderer, read_template_options(row)
        responses = list(map(self.tokenizer.remove_stop_token, example.responses))
        roles = {message["role"] for response in responses for message in response} - {"assistant"}
        if roles and not self.is_sft:
            raise DataError(f"a response has a {min(roles)} message, which would be scored in a data set with images.")
        template = renderer.render_responses(example.prompt, responses, options, Scoring.ALL_ROLES).template
        self.notice_log.log_once(*renderer.get_notices(template))

        def convert_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
            # TRL inserts the images of a row without image parts into its first user message, if that is a string.
            return [
                converted if is_part_list(message["content"]) or message["role"] != "user" else message
                for message, converted in zip(messages, template.convert_messages(messages), strict=True)
            ]

        converted = Example(convert_messages(example.prompt), list(map(convert_messages, responses)))
        return converted, template.convert_options(options)
