"""A prompt made from a row's cells. Only `{name}`, `{{` and `}}` mean anything, so a template can run nothing."""

import json
import re
from collections.abc import Callable
from typing import Any

from rayresume.core.request import FilledTemplate
from rayresume.entrypoints.batch.values import as_json
from rayresume.errors import UsageError

BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
DOUBLE_IT = "For a brace that is text, write {{ or }}"


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        matches = list(BRACES.finditer(text))
        for match in matches:
            if match[0] in ("{", "}"):
                raise UsageError(f"The template has a lone {match[0]} at character {match.start() + 1}. {DOUBLE_IT}.")
        names = [match[1] for match in matches if match[1] is not None]
        self.names = list(dict.fromkeys(names))
        if not self.names:
            raise UsageError("The template names no column, so every row would get one prompt. Write a name as {name}.")

    def render(self, cell: Callable[[str], Any]) -> FilledTemplate:
        """Fill the template in. `cell` gives the value of a column."""
        text = ""
        cells = []
        end = 0
        for match in BRACES.finditer(self._text):
            text += self._text[end : match.start()]
            end = match.end()
            name = match[1]
            if name is None:  # a doubled brace
                text += match[0][0]
            else:
                start = len(text)
                text += cell_text(cell(name), name)
                cells.append(range(start, len(text)))
        filled = FilledTemplate(text + self._text[end:])
        filled.cells = cells
        return filled


def cell_text(cell: Any, column: str) -> str:
    if isinstance(cell, bytes):  # Some programs store text in Parquet as bytes.
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise UsageError(f"The column {column!r:.80} has bytes that are not UTF-8 text.") from None
    value = as_json(cell)
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)
