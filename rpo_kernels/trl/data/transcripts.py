"""Find the turns of a conversation that is stored as one string."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from trl.data_utils import common_prefix_length

from .messages import Message, make_message

Span = tuple[int, int]


class Markers(NamedTuple):
    """Hold the strings that open another role's turn and the string that opens a reply."""

    other_turns: tuple[str, ...]
    reply: str

    def find_context(self, text: str, include_final: bool = False) -> list[Span]:
        """Return each span from another role's marker to the start of the next reply.

        With `include_final`, a last turn without a reply is also a span.
        """
        turn = "|".join(rf"{re.escape(marker)}|\A\s*{re.escape(marker.lstrip())}" for marker in self.other_turns)
        matches = re.finditer(rf"(?:{turn}).*?({re.escape(self.reply)}|\Z)", text, re.DOTALL)
        return [match.span() for match in matches if match[1] or include_final]


TEMPLATES = (
    Markers(("<|im_start|>user", "<|im_start|>tool"), "<|im_start|>assistant\n"),
    Markers(
        ("<|start_header_id|>user", "<|start_header_id|>ipython"), "<|start_header_id|>assistant<|end_header_id|>\n\n"
    ),
    Markers(("<start_of_turn>user",), "<start_of_turn>model\n"),
    Markers(("<|user|>",), "<|assistant|>\n"),
    Markers(("[INST]",), "[/INST]"),
)
SPEAKERS = (
    Markers(("\n\nHuman:",), "\n\nAssistant:"),  # hh-rlhf, in which a single newline starts no turn
    Markers(("\n\nUser:",), "\n\nAssistant:"),
    Markers(("\nHuman:", "\nUser:"), "\nAssistant:"),
    Markers(("### Human:", "### User:"), "### Assistant:"),
    Markers(("USER:",), "ASSISTANT:"),
)
# These locate the start of a reply, but occur inside replies too often to delimit further turns.
HEADINGS = (
    Markers(("### Instruction:",), "### Response:\n"),
    Markers(("### Instruction:",), "### Response:"),
    Markers(("Human:", "User:"), "Assistant:"),
    Markers(("\nQuestion:",), "\nAnswer:"),
    Markers(("\nQ:",), "\nA:"),
)
STOP_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|end|>")
SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^<>\s]+>")


def get_common_prefix(text: str, other_text: str) -> str:
    return text[: common_prefix_length(text, other_text)]  # type: ignore[arg-type]


def derive_markers(separators: Sequence[str]) -> tuple[Markers, ...]:
    """Derive a template's markers from `ChatTemplate.separators`."""
    if not separators:
        return ()
    before_reply, before_user, closing = separators
    # Both separators start with the end of a turn, which must not include the first characters of a marker.
    turn_end = get_common_prefix(get_common_prefix(before_reply, before_user), closing)
    if turn_end.count("<") > turn_end.count(">"):
        turn_end = turn_end[: turn_end.rindex("<")]
    reply = before_reply.removeprefix(turn_end)
    user = before_user.removeprefix(closing if before_user.startswith(closing) else turn_end)
    return (Markers((user,), reply),) if user.strip() and reply.strip() else ()


def detect_markers(text: str, candidates: Sequence[Markers]) -> Markers | None:
    """Return the candidate whose first turn is earliest, since a turn may quote a transcript in another format."""
    matches = [(spans[0][0], item) for item in candidates if item.reply in text and (spans := item.find_context(text))]
    return min(matches, key=lambda match: match[0])[1] if matches else None


def detect_prompt_markers(prompt: str, candidates: Sequence[Markers]) -> Markers | None:
    """Return the markers of `prompt` if it is a transcript that ends by opening a reply."""
    stripped = prompt.rstrip()
    return detect_markers(prompt, [item for item in candidates if stripped.endswith(item.reply.rstrip())])


def is_templated(prompt: str, response: str, model_markers: Sequence[Markers]) -> bool:
    """Return whether the text is the output of a chat template."""
    if not prompt.lstrip().startswith(("<", "[")):
        return detect_prompt_markers(prompt, model_markers) is not None
    return bool(SPECIAL_TOKEN.search(prompt) or detect_markers(prompt + response, (*TEMPLATES, *model_markers)))


def find_marked_reply(chosen: str, rejected: str, candidates: Sequence[Markers]) -> int | None:
    """Return the start of the last reply that opens within the common prefix of both transcripts."""
    prefix = get_common_prefix(chosen, rejected)
    markers = detect_markers(prefix, candidates)
    return markers.find_context(prefix)[-1][1] if markers else None


def find_unmarked_reply(chosen: str, rejected: str) -> int:
    """Return the start of the line, the sentence or else the word in which the two texts first differ."""
    prefix = get_common_prefix(chosen, rejected)
    if chosen == rejected:
        prefix = prefix.rstrip()[:-1]
    for boundary in (r"\n|[.?!](?=\s)|[\u3002\uff1f\uff01]", r"\S(?=\s)"):
        if ends := [match.end() for match in re.finditer(boundary, prefix)]:
            return ends[-1]
    return len(prefix)


def split_transcript(text: str, markers: Markers, first_role: str) -> list[Message]:
    """Convert a transcript to messages. Text before the first marker gets `first_role`."""
    messages: list[Message] = []
    offset = 0
    for start, end in markers.find_context(text, include_final=True):
        messages.append(make_message("assistant" if messages else first_role, text[offset:start].strip()))
        messages.append(make_message("user", text[start:end].removesuffix(markers.reply).partition(":")[2].strip()))
        offset = end
    if not messages or text[:offset].endswith(markers.reply):
        messages.append(make_message("assistant" if messages else first_role, text[offset:].strip()))
    return messages
