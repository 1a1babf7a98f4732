"""Render conversations with a chat template, and verify that every piece of the data is rendered and scored."""

from .renderer import ChatRenderer, RenderedChat, Scoring
from .template import ChatTemplate

__all__ = ["ChatRenderer", "ChatTemplate", "RenderedChat", "Scoring"]
