"""Find the character spans of the assistant's replies in a rendered conversation, and verify them.

The invariant: every piece of the data occurs in the text, the assistant's pieces and each reply's stop token are
scored, and no other role's piece is.

A reply starts where the generation prompt of the preceding messages ends. It ends where the conversation would end if
the reply were the last message. Both offsets are measured from the nearest preceding piece, by rendering only the last
few messages. So earlier messages may render differently by position, and the time is linear in the message count.
"""

import re
import reprlib
from bisect import bisect_right
from contextlib import suppress
from itertools import groupby

from trl.data_utils import common_prefix_length

from ..errors import DataError
from ..messages import Message, Options, make_message
from ..transcripts import Span
from .pieces import PieceIndex, Turn, remove_sentinels, verify_literals
from .template import PROBE_REPLY, PROBE_USER, ChatTemplate

CALL_DELIMITER = re.compile(r"^</|tool.?call", re.IGNORECASE)


class Alignment:
    """Render `messages`, and raise `DataError` unless every piece occurs in `text`.

    The assistant messages from index `prompt_length` on are scored.
    """

    def __init__(
        self,
        template: ChatTemplate,
        messages: list[Message],
        options: Options,
        prompt_length: int,
        add_generation_prompt: bool = False,
    ) -> None:
        self.template, self.options = template, options
        self.text = template.render(messages, options, add_generation_prompt)
        index = PieceIndex(template.literal_pattern)
        turns = [index.mark_message(message) for message in messages]
        marked_options, tools = index.mark_tools(options)
        marked_messages = [turn.message for turn in turns]
        index.locate_pieces(template.render(marked_messages, marked_options, add_generation_prompt), self.text)
        for turn in turns[prompt_length:]:
            turn.is_scored = turn.message["role"] == "assistant"
        self.prompt_end = max((piece.end for turn in turns[:prompt_length] for piece in turn.pieces), default=0)
        self.response_start = min(
            (piece.start for turn in turns[prompt_length:] for piece in turn.pieces), default=len(self.text)
        )
        self.turns = sort_by_rendered_order(turns)
        verify_literals(tools, self.text)
        for turn_index, turn in enumerate(self.turns):
            if turn.literals:
                verify_literals(
                    turn, self.text[self.get_previous_end(turn_index) : self.get_next_start(turn_index + 1)]
                )

    def get_previous_end(self, turn_index: int) -> int:
        """Return the end of the last piece before the turn at `turn_index`."""
        anchor_index = self.find_anchor(turn_index)
        return 0 if anchor_index is None else max(piece.end for piece in self.turns[anchor_index].pieces)

    def get_next_start(self, turn_index: int) -> int:
        """Return the start of the first piece from the turn at `turn_index` on."""
        turns = (self.turns[index] for index in range(turn_index, len(self.turns)))
        return next((min(piece.start for piece in turn.pieces) for turn in turns if turn.pieces), len(self.text))

    def find_anchor(self, turn_count: int) -> int | None:
        return next((index for index in reversed(range(turn_count)) if self.turns[index].pieces), None)

    def find_reply_spans(self, first_start: int | None = None) -> list[Span]:
        """Return a span for each run of scored turns. `first_start` is the first run's start, if already known."""
        spans: list[Span] = []
        for is_scored, group in groupby(range(len(self.turns)), lambda index: self.turns[index].is_scored):
            if is_scored:
                indices = list(group)
                start = self.find_reply_start(indices[0]) if spans or first_start is None else first_start
                end = self.find_reply_end(indices[-1] + 1)
                self.verify_stop_token(self.turns[indices[-1]], start, end)
                spans.append((start, end))
        self.verify_spans(spans)
        return spans

    def prefer_generation_spans(self, spans: list[Span], messages: list[Message]) -> list[Span]:
        """Replace `spans` with the template's `{% generation %}` spans, if these also satisfy the invariant."""
        tagged: list[Span] = []
        for start, end in self.template.find_generation_spans(messages, self.options, self.text):
            if tagged and tagged[-1][1] == start:
                start = tagged.pop()[0]
            if end > max(start, spans[0][0]):
                tagged.append((start, end))
        ends = [[len(self.text[start:end].rstrip()) + start for start, end in items] for items in (spans, tagged)]
        with suppress(DataError):
            self.verify_spans(tagged)
            return tagged if set(ends[0]) <= set(ends[1]) else spans
        return spans

    def find_reply_start(self, turn_index: int) -> int:
        next_start = self.get_next_start(turn_index)
        return (
            min(self.match_suffix(turn_index, add_generation_prompt=True)[0], next_start) if turn_index else next_start
        )

    def find_reply_end(self, turn_count: int) -> int:
        if turn_count == len(self.turns):
            return len(self.text)
        end, is_complete = self.match_suffix(turn_count, add_generation_prompt=False)
        if is_complete or self.text[max(end - 256, 0) : end].rstrip().endswith(self.template.stop_tokens):
            return end
        # The template uses another stop token for a reply that is not the last message.
        token = self.template.token_pattern.search(self.text, end, self.get_next_start(turn_count))
        return token.end() if token else end

    def match_suffix(self, turn_count: int, add_generation_prompt: bool) -> tuple[int, bool]:
        """Render the last of the first `turn_count` turns, and match the output after their last piece with `text`.

        Returns:
            The offset in `text` at which the match ends, and whether the whole output matched.
        """
        anchor_index = self.find_anchor(turn_count)
        first_index = anchor_index or 0
        while first_index and self.turns[first_index].message["role"] not in ("user", "assistant"):
            first_index -= 1
        window = [turn.message for turn in self.turns[first_index:turn_count]]
        if first_index:
            window = [PROBE_USER, PROBE_REPLY, *window] if window[0]["role"] == "user" else [PROBE_USER, *window]
        suffix, offsets = remove_sentinels(self.template.render(window, self.options, add_generation_prompt))
        start = 0
        if anchor_index is not None:
            anchor = max(self.turns[anchor_index].pieces, key=lambda piece: piece.end)
            start, suffix = anchor.end, suffix[offsets.get(f"{anchor.index}b", len(suffix)) :]
        end = start + count_common_characters(suffix, self.text[start : start + len(suffix)])
        if end - start == len(suffix):
            return end, True
        # Two different control tokens share at least their opening bracket.
        opening = self.text.rfind("<", start, end)
        return opening if opening > self.text.rfind(">", start, end) else end, False

    def verify_stop_token(self, turn: Turn, start: int, end: int) -> None:
        start = max((piece.end for piece in turn.pieces), default=start)
        closing = self.text[start:end].rstrip()
        token = "".join(self.template.token_pattern.findall(closing)[-1:])
        is_stop_token = token in self.template.stop_tokens or (
            bool(token and self.template.stop_tokens) and closing.endswith(token) and not CALL_DELIMITER.search(token)
        )
        if not is_stop_token:
            raise DataError(
                "the chat template renders no stop token after the assistant message, so the model would not learn "
                "to stop. Use a template that ends each assistant message with a stop token."
            )

    def verify_spans(self, spans: list[Span]) -> None:
        boundaries = [offset for span in spans for offset in span]
        for turn in self.turns:
            for piece in turn.pieces:
                first, last = bisect_right(boundaries, piece.start), bisect_right(boundaries, piece.end - 1)
                if first != last or first % 2 != turn.is_scored:
                    raise DataError(
                        f"the chat template renders the {piece.kind} {reprlib.repr(piece.text)} out of order, so the "
                        "assistant's tokens cannot be separated from those of other roles."
                    )


def count_common_characters(text: str, other_text: str) -> int:
    return len(text) if other_text.startswith(text) else common_prefix_length(text, other_text)  # type: ignore[arg-type]


def sort_by_rendered_order(turns: list[Turn]) -> list[Turn]:
    """Split off the content of a tool-calling turn if the template renders it after the tool results."""
    result: list[Turn] = []
    deferred: list[Turn] = []
    for index, turn in enumerate(turns):
        if turn.message["role"] != "tool":
            result += deferred
            deferred = []
        if "tool_calls" in turn.message:
            end_index = next(
                (end for end in range(index + 1, len(turns)) if turns[end].message["role"] != "tool"), None
            )
            results = [piece.start for other in turns[index + 1 : end_index] for piece in other.pieces]
            if results and (late_pieces := [piece for piece in turn.pieces if piece.start > results[0]]):
                deferred = [Turn(make_message("assistant", turn.message["content"]), turn.is_scored, late_pieces)]
                pieces = [piece for piece in turn.pieces if piece.start <= results[0]]
                turn = Turn(turn.message | {"content": ""}, turn.is_scored, pieces, turn.literals)
        result.append(turn)
    return result + deferred
