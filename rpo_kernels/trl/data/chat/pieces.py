"""Locate each piece of a conversation's text in the output of a chat template.

Searching the output for a piece can match template text or another message. So the conversation is rendered a second
time with a numbered sentinel on each side of every piece. The sentinels give exact offsets, and a missing sentinel
identifies a dropped piece. The offsets are valid only if removing the sentinels reproduces the real output.
"""

import json
import re
import reprlib
from dataclasses import dataclass, field
from typing import Any

from ..errors import DataError
from ..messages import REASONING_KEYS, Message, Options, is_part_list

# ASCII letters and digits are invariant under JSON and Python escaping.
SENTINEL = re.compile(r"qzjx(\d+[ab])")


@dataclass(slots=True)
class Piece:
    index: int
    kind: str
    text: str
    start: int = -1
    end: int = -1


@dataclass(slots=True)
class Turn:
    """Hold a message with sentinels, its pieces, and the literals that cannot take sentinels, such as numbers."""

    message: Message
    is_scored: bool = False
    pieces: list[Piece] = field(default_factory=list)
    literals: list[tuple[str, str]] = field(default_factory=list)  # (kind, text)


class DroppedTextError(DataError):
    def __init__(self, kind: str, text: str) -> None:
        super().__init__(
            f"the chat template drops the {kind} {reprlib.repr(text)}. "
            "Use a template that renders it, or remove it from the data."
        )


class PieceIndex:
    """Insert sentinels into messages and tool lists, and record the pieces that they delimit."""

    def __init__(self, literal_pattern: re.Pattern[str]) -> None:
        self.literal_pattern = literal_pattern
        self.pieces: list[Piece] = []

    def mark_message(self, message: Message) -> Turn:
        turn, role, content = Turn(dict(message)), message["role"], message["content"]
        kind = "tool result" if role == "tool" else f"{role} message"
        if "tool_calls" in message:
            kind = "text beside a tool call"
        if isinstance(content, str):
            turn.message["content"] = self.mark_content(turn, kind, content)
        elif is_part_list(content) and (role != "tool" or all(part["type"] in ("text", "image") for part in content)):
            turn.message["content"] = [self.mark_part(turn, kind, part) for part in content]
        else:
            turn.message["content"] = self.mark_value(turn, kind, content)
        if len(message) == 2:
            return turn
        keys = [key for key in REASONING_KEYS if message.get(key)]
        if not all(isinstance(message[key], str) for key in keys):
            raise DataError(f"the reasoning of an {role} message must be text.")
        marked = {text: self.mark_content(turn, "reasoning", text) for text in dict.fromkeys(map(message.get, keys))}
        turn.message |= {key: marked[message[key]] for key in keys}
        if "tool_calls" in message:
            turn.message["tool_calls"] = [self.mark_call(turn, call) for call in message["tool_calls"]]
        return turn

    def mark_part(self, turn: Turn, kind: str, part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] == "text":
            return part | {"text": self.mark_content(turn, kind, part.get("text") or "")}
        if part["type"].removeprefix("input_").startswith(("image", "video", "audio")):
            return part
        values = {key: value for key, value in part.items() if key in ("text", "content", "input", *REASONING_KEYS)}
        kind = f"{part['type']} part of the {kind}"
        return part | {key: self.mark_value(turn, kind, value) for key, value in values.items()}

    def mark_call(self, turn: Turn, call: dict[str, Any]) -> dict[str, Any]:
        function, piece_count = dict(call["function"]), len(turn.pieces)
        if isinstance(function["arguments"], str):  # This literal is absent if the template encodes it again.
            turn.literals.append(("unparsed tool call arguments", function["arguments"]))
        function["arguments"] = self.mark_value(turn, "tool call argument", function["arguments"])
        if len(turn.pieces) == piece_count:
            function["name"] = self.mark_text(turn, "tool call", function["name"])
        else:  # Templates branch on the names of built-in tools.
            turn.literals.append(("tool call", function["name"]))
        return call | {"function": function}

    def mark_tools(self, options: Options) -> tuple[Options, Turn]:
        turn, tools, kind = Turn({}), [], "'tools' entry"
        for tool in options.get("tools", ()):
            function = tool.get("function", tool)
            key = next((key for key in ("description", "name", "type") if isinstance(function.get(key), str)), "")
            parameters = function.get("parameters")
            properties = parameters.get("properties") if isinstance(parameters, dict) else None
            properties = properties if isinstance(properties, dict) else {}
            descriptions = [item.get("description") or "" for item in properties.values() if isinstance(item, dict)]
            turn.literals += [
                (kind, str(text).strip()) for text in (function.get("name", ""), *properties, *descriptions)
            ]
            key = key if function.get(key, "").strip() else "name"
            function = function | {key: self.mark_text(turn, kind, str(function.get(key, "")))}
            tools.append(tool | {"function": function} if "function" in tool else function)
        return options | {"tools": tools} if tools else options, turn

    def mark_value(self, turn: Turn, kind: str, value: Any) -> Any:
        if isinstance(value, str):
            return self.mark_text(turn, kind, value)
        if isinstance(value, list):
            return [self.mark_value(turn, kind, item) for item in value]
        if isinstance(value, dict):  # A sentinel in a key would change the order under `dictsort`.
            turn.literals += [(kind, key) for key in value]
            return {key: self.mark_value(turn, kind, item) for key, item in value.items()}
        if value is not None and not isinstance(value, bool):
            turn.literals.append((kind, str(value)))
        return value

    def mark_content(self, turn: Turn, kind: str, text: Any) -> str:
        """Mark the text between the strings on which the template branches, such as `</think>`."""
        segments = self.literal_pattern.split(text)
        reasoning_end = segments.index("</think>") if "</think>" in segments else 0
        for index in range(0, len(segments), 2):
            segments[index] = self.mark_text(turn, "reasoning" if index < reasoning_end else kind, segments[index])
        return "".join(segments)

    def mark_text(self, turn: Turn, kind: str, text: str) -> str:
        """Leave outer whitespace outside the sentinels, so that the template can trim it."""
        if not (stripped := text.strip()):
            return text
        piece, start = Piece(len(self.pieces), kind, stripped), text.index(stripped[0])
        self.pieces.append(piece)
        turn.pieces.append(piece)
        return f"{text[:start]}qzjx{piece.index}a{stripped}qzjx{piece.index}b{text[start + len(stripped) :]}"

    def locate_pieces(self, marked_text: str, text: str) -> None:
        """Set each piece's offsets in `text`, which is the output for the conversation without sentinels."""
        unmarked_text, offsets = remove_sentinels(marked_text)
        for piece in self.pieces:
            piece.start, piece.end = offsets.get(f"{piece.index}a", -1), offsets.get(f"{piece.index}b", -1)
            rendered = unmarked_text[piece.start : piece.end] if piece.start >= 0 and piece.end >= 0 else ""
            # Escaping lengthens a piece, and some templates collapse whitespace.
            if rendered != piece.text and len("".join(rendered.split())) < len("".join(piece.text.split())):
                raise DroppedTextError(piece.kind, piece.text)
        if unmarked_text != text:
            raise DataError("the chat template branches on the text of a message, so its output cannot be verified.")


def remove_sentinels(marked_text: str) -> tuple[str, dict[str, int]]:
    """Return the text without sentinels, and the offset of each sentinel's first occurrence."""
    segments, offset = SENTINEL.split(marked_text), 0
    offsets: dict[str, int] = {}
    for text, sentinel in zip(segments[::2], segments[1::2], strict=False):
        offset += len(text)
        offsets.setdefault(sentinel, offset)
    return "".join(segments[::2]), offsets


def verify_literals(turn: Turn, text: str) -> None:
    for kind, literal in turn.literals:
        if literal not in text and (
            kind.startswith("unparsed")
            or not any(json.dumps(literal, ensure_ascii=escapes)[1:-1] in text for escapes in (False, True))
        ):
            raise DroppedTextError(kind, literal)
