"""Patterns that match fixed texts."""

import re
from collections.abc import Iterable


def any_of(texts: Iterable[str]) -> str:
    """A pattern that matches any of the texts, and tries them in this order. With no texts, it never matches."""
    return "|".join(map(re.escape, texts)) or "(?!)"
