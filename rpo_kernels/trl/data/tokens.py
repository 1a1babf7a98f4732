"""Tokenize a prompt with its responses. RPO, SFT and KTO all use this module."""

import re
import reprlib
from typing import Any, NamedTuple

from trl.data_utils import common_prefix_length

from .chat import ChatRenderer, Scoring
from .encoder import EncodedText, Encoder, Ids
from .errors import DataError
from .examples import Example
from .layouts import PairReader
from .messages import Message, Row, read_template_options
from .transcripts import (
    SPEAKERS,
    STOP_TOKENS,
    TEMPLATES,
    Span,
    derive_markers,
    detect_prompt_markers,
    is_templated,
)

PROMPT_MISMATCH_NOTICE = (
    "The last tokens of a prompt change once a response follows, so training sees a context that generation does not. "
    "Tokens merge at the boundary, or the chat template renders the two differently."
)


class RenderedExample(NamedTuple):
    prompt: str
    texts: list[str]  # the prompt followed by each response
    spans: list[list[Span]]  # the scored characters of each text
    is_prefix: bool  # whether scoring starts at the first token that differs from the prompt's
    add_special_tokens: bool
    notices: list[str]


class TokenizedExample(NamedTuple):
    prompt_ids: Ids
    response_ids: list[Ids]
    contexts: list[list[Span]]  # the unscored tokens of each response
    notices: list[str]


class ExampleTokenizer:
    """Render and tokenize examples, given only a tokenizer or processor. `chat_template` overrides its template."""

    def __init__(self, processing_class: Any, as_chat: bool | None = None, chat_template: str | None = None) -> None:
        self.renderer = ChatRenderer(processing_class, chat_template)
        template = self.renderer.template
        self.tokenizer = template.tokenizer
        self.encoder = Encoder(self.tokenizer)
        self.reader = PairReader(as_chat, derive_markers(template.separators))
        self.boundary_token = self.encoder.find_boundary_token("".join(template.separators[:1]))
        added_tokens = self.tokenizer.get_added_vocab()
        stop_tokens = [token for token in (*STOP_TOKENS, *template.stop_tokens) if token in added_tokens]
        self.stop_tokens = tuple(filter(None, (self.tokenizer.eos_token, *stop_tokens)))
        # This tokenizer option applies only inside `apply_chat_template`, which does not return offsets with it.
        is_sanitized = getattr(self.tokenizer, "sanitize_control_tokens", False)
        self.sanitized_pattern = re.compile("|".join(map(re.escape, added_tokens))) if is_sanitized else None

    def render_example(self, example: Example, row: Row, scoring: Scoring = Scoring.ASSISTANT) -> RenderedExample:
        if isinstance(example.prompt, str):
            return self.render_text(example.prompt, example.responses, scoring is not Scoring.ALL_ROLES)
        responses = list(map(self.remove_stop_token, example.responses))
        if self.sanitized_pattern and (token := self.sanitized_pattern.search(str([example.prompt, responses]))):
            raise DataError(f"a message contains {token[0]!r}, and sanitize_control_tokens=True is not supported.")
        chat = self.renderer.render_responses(example.prompt, responses, read_template_options(row), scoring)
        notices = self.renderer.get_notices(chat.template)
        return RenderedExample(chat.prompt, chat.texts, chat.spans, chat.is_prefix, chat.template.is_processor, notices)

    def render_text(self, prompt: str, responses: list[str], assistant_only: bool) -> RenderedExample:
        """Append the EOS token, and exclude other roles' turns from the responses to a transcript."""
        markers = detect_prompt_markers(prompt, (*self.reader.model_markers, *TEMPLATES, *SPEAKERS))
        texts, spans = [], []
        for response in responses:
            if not response.rstrip().endswith(self.stop_tokens):
                response += self.tokenizer.eos_token
            context = markers.find_context(response, include_final=True) if markers and assistant_only else []
            texts.append(prompt + response)
            scored = complement_spans(context, 0, len(response), keep_first=True)
            spans.append([(len(prompt) + start, len(prompt) + end) for start, end in scored])
        return RenderedExample(prompt, texts, spans, True, True, [])

    def validate_separator(self, example: Example) -> None:
        """Reject, under `as_chat=None`, plain text for a chat model that would be joined without a separator."""
        prompt = example.prompt
        if self.reader.as_chat is not None or not (self.renderer.template.text and isinstance(prompt, str)):
            return
        response = next((text for text in example.responses if text[:1].strip()), "")
        if not (response and prompt[-1:].strip()) or is_templated(prompt, response, self.reader.model_markers):
            return
        if not detect_prompt_markers(prompt, self.reader.markers):
            raise DataError(
                f"the model has a chat template, and the plain text would be joined without a separator, as "
                f"{reprlib.repr(prompt[-12:] + response[:12])}. Set as_chat=True to apply the template, or "
                "as_chat=False to keep the text as it is."
            )

    def remove_stop_token(self, response: list[Message]) -> list[Message]:
        """Remove a stop token from the end of the last message, because the template appends one."""
        content = response[-1]["content"] if response else None
        if isinstance(content, str) and (text := content.rstrip()).endswith(self.stop_tokens):
            token = next(token for token in self.stop_tokens if text.endswith(token))
            return [*response[:-1], response[-1] | {"content": text.removesuffix(token)}]
        return response

    def tokenize_examples(self, examples: list[RenderedExample]) -> list[TokenizedExample]:
        parts = list(map(self.split_common_prefix, examples))
        items = [
            (text, rest.add_special_tokens) for prefix, rest in parts for text in (prefix, rest.prompt, *rest.texts)
        ]
        encoded, results = iter(self.encoder.encode_texts(items)), []
        for prefix, rest in parts:
            prefix_ids, prompt_ids = next(encoded).ids, next(encoded).ids
            result = self.split_tokens(rest, prompt_ids, [next(encoded) for _ in rest.texts])
            results.append(result._replace(prompt_ids=prefix_ids + result.prompt_ids) if prefix else result)
        return results

    def split_common_prefix(self, example: RenderedExample) -> tuple[str, RenderedExample]:
        """Split off the text before the prompt's last `boundary_token`, so that it is tokenized only once."""
        if not self.boundary_token or example.add_special_tokens:
            return "", example
        length = max(example.prompt.rfind(self.boundary_token), 0)
        expected = example.prompt[: length + len(self.boundary_token)]
        sides = zip(example.texts, example.spans, strict=True)
        if not all(text.startswith(expected) and spans[0][0] >= length for text, spans in sides):
            return "", example
        texts = [text[length:] for text in example.texts]
        spans = [[(start - length, end - length) for start, end in side] for side in example.spans]
        return example.prompt[:length], example._replace(prompt=example.prompt[length:], texts=texts, spans=spans)

    def split_tokens(self, example: RenderedExample, prompt_ids: Ids, texts: list[EncodedText]) -> TokenizedExample:
        """Split at the first token in which any text differs from the prompt, as TRL does."""
        length = len(prompt_ids)
        start = min(
            length if text.ids[:length] == prompt_ids else common_prefix_length(prompt_ids, text.ids) for text in texts
        )
        notices = [*example.notices, PROMPT_MISMATCH_NOTICE] if start < length else example.notices
        scored = []
        for text, spans in zip(texts, example.spans, strict=True):
            is_whole = example.is_prefix and len(spans) == 1 and spans[0][1] == len(text.text)
            token_spans = [(start, len(text.ids))] if is_whole else self.encoder.find_token_spans(text, spans)
            scored.append([(start, token_spans[0][1]), *token_spans[1:]] if example.is_prefix else token_spans)
        start = min([start, *(spans[0][0] for spans in scored if spans)])
        contexts = [
            [(first - start, end - start) for first, end in complement_spans(spans, start, len(text.ids))]
            for text, spans in zip(texts, scored, strict=True)
        ]
        return TokenizedExample(prompt_ids[:start], [text.ids[start:] for text in texts], contexts, notices)


def complement_spans(spans: list[Span], start: int, end: int, keep_first: bool = False) -> list[Span]:
    """Return the non-empty gaps between sorted `spans` in [start, end). With `keep_first`, the first may be empty."""
    offsets = [start, *(offset for span in spans for offset in span), end]
    gaps = enumerate(zip(offsets[::2], offsets[1::2], strict=True))
    return [gap for index, gap in gaps if gap[0] < gap[1] or (keep_first and not index)]
