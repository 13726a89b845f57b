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
        self._text, found = text, list(BRACES.finditer(text))
        if lone := next((match for match in found if len(match[0]) == 1), None):
            raise UsageError(f"The template has a lone {lone[0]} at character {lone.start() + 1}. {DOUBLE_IT}.")
        self.names = list(dict.fromkeys(match[1] for match in found if match[1] is not None))
        if not self.names:
            raise UsageError("The template names no column, so every row would get one prompt. Write a name as {name}.")

    def render(self, cell: Callable[[str], Any]) -> FilledTemplate:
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
    if isinstance(cell, bytes):  # some writers store text so
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise UsageError(f"The column {column!r:.80} has bytes that are not UTF-8 text.") from None
    value = as_json(cell)
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
