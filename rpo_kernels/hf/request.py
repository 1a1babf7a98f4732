"""What a call asks for, apart from the inputs that go on to the model."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from ..checks import check_labels, check_type
from ..head.options import HeadOptions


@dataclass(frozen=True, eq=False)
class Request:
    """`model_logprobs` describes the fields."""

    labels: Tensor
    cu_seqlens: Tensor | None = None
    share_prompts: bool = True
    shift: bool = True
    ignore_index: int = -100
    support_ids: Tensor | None = None
    score_ids: Tensor | None = None
    float32_head: bool = False
    options: HeadOptions = field(default_factory=HeadOptions)

    def __post_init__(self) -> None:
        check_type("share_prompts", self.share_prompts, bool)
        check_type("float32_head", self.float32_head, bool)
        check_labels(self.labels, self.cu_seqlens, self.shift, self.ignore_index)
        if self.labels.ndim != 2:
            raise ValueError(f"labels must have shape [rows, T], not {list(self.labels.shape)}")
        for name, ids in (("support_ids", self.support_ids), ("score_ids", self.score_ids)):
            if ids is None:
                continue
            check_type(name, ids, Tensor)
            if ids.shape[:-1] != self.labels.shape or ids.dtype not in (torch.int32, torch.int64):
                raise ValueError(
                    f"{name} must be integers of shape {[*self.labels.shape, 'K']}, with K ids for each label, "
                    f"not {ids.dtype} of shape {list(ids.shape)}"
                )


# A scale or a cap is the model's to decide.
_HEAD_KEYWORDS = [each.name for each in fields(HeadOptions) if each.name not in ("logit_scale", "softcap")]
_BATCH_KEYWORDS = [each.name for each in fields(Request) if each.name != "options"]
OWN_KEYWORDS = (*_HEAD_KEYWORDS, *_BATCH_KEYWORDS, "shift_labels")


def split_keywords(keywords: dict[str, Any]) -> tuple[Request, dict[str, Any]]:
    """Return the request, and the keywords that are left for the model."""
    options = HeadOptions(**{name: keywords[name] for name in _HEAD_KEYWORDS if name in keywords})
    own = {"labels": None} | {name: keywords[name] for name in _BATCH_KEYWORDS if name in keywords}
    if keywords.get("shift_labels") is not None:
        own |= {"labels": keywords["shift_labels"], "shift": False}
    request = Request(**own, options=options)  # type: ignore[arg-type]
    return request, {name: value for name, value in keywords.items() if name not in OWN_KEYWORDS}
