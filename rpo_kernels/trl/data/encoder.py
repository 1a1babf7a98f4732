"""Tokenize text in batches, with the ids that TRL gets for one text at a time, and map offsets to token indices."""

from bisect import bisect_left, bisect_right
from itertools import groupby
from typing import Any, NamedTuple

from trl.data_utils import common_prefix_length

from .transcripts import Span

Ids = list[int]


class EncodedText(NamedTuple):
    text: str
    ids: Ids
    encoding: Any  # None unless the tokenizer is backed by `tokenizers`
    add_special_tokens: bool


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        with_special, without_special = (tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (True, False))
        self.appends_eos = with_special[-1:] == [tokenizer.eos_token_id] != without_special[-1:]

    def encode_texts(self, items: list[tuple[str, bool]]) -> list[EncodedText]:
        """Encode (text, add_special_tokens) items. No text gets a second BOS token, or an EOS token."""
        bos_token, encoded = self.tokenizer.bos_token, []
        for add_special_tokens, group in groupby(
            items, lambda item: item[1] and not (bos_token and item[0].startswith(bos_token))
        ):
            texts = [text for text, _ in group]
            batch = self.tokenizer(
                texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
            )
            for text, ids, encoding in zip(
                texts, batch["input_ids"], batch.encodings or [None] * len(texts), strict=True
            ):
                ids = ids[:-1] if self.appends_eos and add_special_tokens else ids
                encoded.append(EncodedText(text, ids, encoding, add_special_tokens))
        return encoded

    def find_boundary_token(self, text: str) -> str | None:
        """Return an added token in `text` before which any string can be split without changing its ids."""
        tokens = self.tokenizer.added_tokens_decoder.values() if self.tokenizer.is_fast else ()
        for token in tokens:
            if token.content in text and not (token.normalized or token.lstrip or token.single_word):
                is_unique = sum(token.content in other.content for other in tokens) == 1
                if is_unique and token.content.strip() and not self.tokenizer.split_special_tokens:
                    return token.content
        return None

    def find_token_spans(self, encoded: EncodedText, spans: list[Span]) -> list[Span]:
        """Return the range of the tokens that overlap each character span."""
        if encoded.encoding is None:
            prefixes = [(encoded.text[:offset], encoded.add_special_tokens) for span in spans for offset in span]
            indices = [common_prefix_length(prefix.ids, encoded.ids) for prefix in self.encode_texts(prefixes)]
            return list(zip(indices[::2], indices[1::2], strict=True))
        offsets = encoded.encoding.offsets[: len(encoded.ids)]
        return [
            (
                bisect_right(offsets, start, key=lambda offset: offset[1]),
                # With `trim_offsets`, a whitespace token has an empty range at its end.
                bisect_left(offsets, end, key=lambda offset: min(offset[0], offset[1] - 1)),
            )
            for start, end in spans
        ]
