"""Normalize, verify and tokenize the prompts of GRPO and RLOO."""

from collections.abc import Callable
from typing import Any

from datasets import Features

from .chat import ChatRenderer
from .chat.alignment import Alignment
from .columns import AnyDataset, get_features, restore_row
from .encoder import Encoder
from .errors import DataError
from .examples import read_generation_prompt
from .mapping import NoticeLog
from .messages import TEMPLATE_FIELDS, Message, Options, Row, is_part_list, read_template_options
from .validation import validate_datasets

PROMPT_FIELDS = ("prompt", "messages", "conversations", *TEMPLATE_FIELDS)


class PromptTokenizer:
    """Tokenize prompts for generation. The constructor validates the data sets.

    Args:
        args: the trainer's config. A row's `chat_template_kwargs` override those of `args`.
        chat_template: the template that the trainer uses instead of the tokenizer's, if any.
        has_tools: whether the trainer runs tools. TRL then renders the prompts, with those tools.
    """

    def __init__(
        self,
        processing_class: Any,
        args: Any,
        train_dataset: AnyDataset,
        eval_dataset: Any,
        chat_template: str | None = None,
        has_tools: bool = False,
    ) -> None:
        self.renderer = ChatRenderer(processing_class, chat_template)
        self.encoder = Encoder(self.renderer.template.tokenizer)
        self.options, self.has_tools = args.chat_template_kwargs or {}, has_tools
        self.notice_log = NoticeLog(args.process_index == 0)
        self.train_features = get_features(train_dataset)
        self.batch_options: list[Options] = []
        validate_datasets(self.validate_row, train_dataset, eval_dataset)

    def read_row(self, row: Row, features: Features | None) -> tuple[dict[str, Any], Options]:
        """Return `row` with a normalized `prompt`, and its template options."""
        restored = restore_row(row, features, PROMPT_FIELDS)
        if (prompt := read_generation_prompt(restored)) is None:
            return dict(row), {}
        return {**row, "prompt": prompt}, read_template_options(restored)

    def validate_row(self, row: Row, features: Features | None) -> None:
        row, options = self.read_row(row, features)
        if isinstance(row.get("prompt"), list):
            self.render_prompt(row["prompt"], options, bool(row.get("image") or row.get("images")))

    def normalize_batch(self, rows: list[Row], is_training: bool) -> list[dict[str, Any]]:
        """Normalize a generation batch, and keep its template options for `tokenize_prompts`."""
        results = [self.read_row(row, self.train_features if is_training else None) for row in rows]
        self.batch_options = [options for _, options in results]
        return [row for row, _ in results]

    def tokenize_prompts(self, prompts: list[Any], tokenize_with_trl: Callable[[list[Any]], Any]) -> Any:
        """Return the ids and the images of `prompts`, as TRL's `_tokenize_prompts` does."""
        if not isinstance(prompts[0], list):
            return tokenize_with_trl(prompts)
        batch_options = self.batch_options if len(self.batch_options) == len(prompts) else [{}] * len(prompts)
        has_images = any(has_image(message) for prompt in prompts for message in prompt)
        texts = [self.render_prompt(*item, has_images) for item in zip(prompts, batch_options, strict=True)]
        if has_images or self.has_tools:
            return tokenize_with_trl(list(map(self.renderer.template.convert_messages, prompts)))
        encoded = self.encoder.encode_texts([(text, self.renderer.template.is_processor) for text in texts])
        return [item.ids for item in encoded], None

    def render_prompt(self, prompt: list[Message], options: Options, has_images: bool) -> str:
        if not (has_images or self.has_tools):
            text, template = self.renderer.render_prompt(prompt, self.options | options)
            self.notice_log.log_once(*self.renderer.get_notices(template))
            return text
        if ignored := [name for name in options if not (name == "tools" and self.has_tools)]:
            raise DataError(f"the row sets {ignored}, which is not supported with images or with the trainer's tools.")
        return Alignment(self.renderer.template, prompt, self.options, len(prompt), add_generation_prompt=True).text


def has_image(message: Message) -> bool:
    return is_part_list(message["content"]) and any(part["type"] != "text" for part in message["content"])
