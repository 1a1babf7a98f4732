"""Select, for each row, the first variant of the chat template that satisfies the invariant in `alignment`."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from trl.chat_template_utils import get_training_chat_template

from ..errors import DataError
from ..messages import Message, Options
from ..transcripts import Span
from .alignment import Alignment, count_common_characters
from .template import ChatTemplate

# The options with which templates keep the reasoning of every assistant message.
REASONING_OPTIONS = {
    **dict.fromkeys(("preserve_thinking", "keep_past_thinking"), True),
    **dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), False),
}
# gpt-oss and Gemma 4 have no such option, so the conditions under which they drop reasoning are removed.
REASONING_PATCHES = {
    r" and not future_final_message\.found": "",
    r"\{#- CoT is dropped during all previous turns.*?#\}": (
        '{%- if message.thinking %}{{- "<|start|>assistant<|channel|>analysis<|message|>" + message.thinking + '
        '"<|end|>" }}{%- endif %}'
    ),
    r'raise_exception\("Cannot pass both content and thinking.*?"\)': (
        '"<|start|>assistant<|channel|>analysis<|message|>" + message.thinking + "<|end|>" + '
        '"<|start|>assistant<|channel|>commentary<|message|>" + message.content + "<|end|>"'
    ),
    r"loop\.index0 > ns_turn\.last_user_idx( and message\.get\('tool_calls'\))?": "true",
    r"strip_thinking\((message\['content'\]|item\['text'\])\)": r"(\1 | trim)",
    # The first revisions of Gemma 4's template render no reasoning field.
    r"(?=\{%- if message\['tool_calls'\] -%\})(?<=role \+ '\\n' \}\}\n\n {12})": (
        r"{%- if message.reasoning %}{{- '<|channel>thought\\n' + message.reasoning + '\\n<channel|>' }}{%- endif %}"
    ),
}


class Scoring(Enum):
    """Select the scored tokens of a response."""

    ASSISTANT = auto()
    GENERATION_TAGS = auto()  # as ASSISTANT, for one response, with the boundaries of TRL's `assistant_only_loss`
    ALL_ROLES = auto()


class RenderedChat(NamedTuple):
    """Hold a prompt and its responses as text, in which the tokens that overlap `spans` are scored."""

    prompt: str
    texts: list[str]  # the prompt followed by each response
    spans: list[list[Span]]
    is_prefix: bool  # whether the first span of every text starts where the text diverges from `prompt`
    template: ChatTemplate


class ChatRenderer:
    """Render rows with the template of `processing_class`, or with `source` if given, or else with a variant."""

    def __init__(self, processing_class: Any, source: str | None = None) -> None:
        self.processing_class = processing_class
        self.template = ChatTemplate(processing_class, source)

    @cached_property
    def variants(self) -> dict[ChatTemplate, str]:
        """Map each fallback template to the message that is logged when it is used."""
        variants, source = {}, None
        with suppress(ValueError):  # TRL has no training variant of this template.
            source = get_training_chat_template(self.processing_class, require_prefix_preservation=False)
        notice = (
            "The model's chat template drops text or a stop token of some rows, so these are tokenized with {}. "
            "The tokenizer keeps its own template."
        )
        if source:
            variants[ChatTemplate(self.processing_class, source)] = notice.format("TRL's training variant")
        patched = text = source or self.template.text
        for pattern, replacement in REASONING_PATCHES.items():
            patched = re.sub(pattern, replacement, patched)
        if patched != text or any(name in text for name in REASONING_OPTIONS):
            template = ChatTemplate(self.processing_class, source if patched == text else patched, REASONING_OPTIONS)
            variants[template] = notice.format("a training variant that keeps all reasoning")
        return variants

    def get_notices(self, template: ChatTemplate) -> list[str]:
        return [] if template is self.template else [self.variants[template]]

    def iterate_templates(self) -> Iterator[ChatTemplate]:
        if not self.template.text:
            raise DataError("the row is a conversation, and the tokenizer has no chat template. Set `chat_template`.")
        yield self.template
        yield from self.variants

    def select_template[Result](self, render: Callable[[ChatTemplate], Result]) -> Result:
        """Return the first result of `render` without a `DataError`, or raise that of the last variant."""
        for template in self.iterate_templates():
            try:
                return render(template)
            except DataError as error:
                last_error = error
        raise last_error

    def render_prompt(self, prompt: list[Message], options: Options) -> tuple[str, ChatTemplate]:
        """Render a prompt for generation."""
        return self.select_template(
            lambda template: (Alignment(template, prompt, options, len(prompt), True).text, template)
        )

    def render_responses(
        self, prompt: list[Message], responses: list[list[Message]], options: Options, scoring: Scoring
    ) -> RenderedChat:
        """Render all `responses` with the same template."""
        return self.select_template(lambda template: render_responses(template, prompt, responses, options, scoring))


def render_responses(
    template: ChatTemplate, prompt: list[Message], responses: list[list[Message]], options: Options, scoring: Scoring
) -> RenderedChat:
    alignments = [Alignment(template, prompt + response, options, len(prompt)) for response in responses]
    prompt_text = template.render(prompt, options, add_generation_prompt=True) if prompt else ""
    starts = [count_common_characters(prompt_text, alignment.text) for alignment in alignments]
    is_prefix = all(
        alignment.prompt_end <= start <= alignment.response_start
        and (scoring is Scoring.ALL_ROLES or (prompt and response[0]["role"] == "assistant"))
        for alignment, start, response in zip(alignments, starts, responses, strict=True)
    )
    spans = []
    for alignment, start in zip(alignments, starts, strict=True):
        if scoring is not Scoring.ALL_ROLES:
            spans.append(alignment.find_reply_spans(start if is_prefix else None))
            continue
        start = start if is_prefix else alignment.find_reply_start(len(prompt))
        if alignment.turns[-1].is_scored:
            alignment.verify_stop_token(alignment.turns[-1], start, len(alignment.text))
        spans.append([(start, len(alignment.text))])
    if scoring is Scoring.GENERATION_TAGS:
        tagged = [alignments[0].prefer_generation_spans(spans[0], prompt + responses[0])]
        spans, is_prefix = tagged, is_prefix and tagged[0][0][0] <= starts[0]
    return RenderedChat(prompt_text, [alignment.text for alignment in alignments], spans, is_prefix, template)
