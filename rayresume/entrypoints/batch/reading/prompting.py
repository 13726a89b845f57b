"""Which of a row's cells are read, and how they become the fields of a request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from rayresume.core.request import Json
from rayresume.entrypoints.batch.reading import tables
from rayresume.entrypoints.batch.reading.rows import is_openai, used_fields
from rayresume.entrypoints.batch.reading.template import DOUBLE_IT, Template, cell_text
from rayresume.errors import UsageError
from rayresume.inputs.fields import suggestion


@dataclass(frozen=True)
class Prompting:
    """A cell that is read as data, and not for what its column is called, has the key `{column}`."""

    template: str | None = None
    system: str | None = None
    chat: bool = False  # a text prompt becomes a user's message
    id_column: str | None = None
    partition: Json = field(default_factory=dict)  # the cells that a file's path gives all its rows

    def to_json(self) -> Json:
        return {name: value for name in ("template", "system", "chat", "id_column") if (value := getattr(self, name))}

    @cached_property
    def _template(self) -> Template | None:
        return None if self.template is None else Template(self.template)

    @cached_property
    def required(self) -> list[str]:
        """The columns that the flags name."""
        return [*(self._template.names if self._template else ()), *([self.id_column] if self.id_column else ())]

    @cached_property
    def _also_fields(self) -> dict[str, str]:
        """Those of `required` that are read for what they are called too, each with its field."""
        return {name: known for name in self.required for known in self._known([name]).values()}

    def _known(self, names: Sequence[str]) -> dict[int, str]:
        known = tables.option_columns(names) if self.template else tables.known_columns(names)
        return {place: name for place, name in known.items() if not (self.id_column and name in ("id", "custom_id"))}

    def stray_options(self, names: Sequence[str]) -> list[str]:
        """Columns that say that they are options, but are none, and that no flag names."""
        prefixed = [name for name in names if tables.normal(name).startswith(tables.PREFIX)]
        return [name for name in prefixed if not self.columns([name])]

    def columns(self, names: Sequence[str]) -> dict[int, str]:
        """The fields of a table that are read, by position."""
        wanted = {tables.normal(name) for name in (*self.required, *(["id"] if self.template else ()))}
        data = {place: f"{{{name}}}" for place, name in enumerate(names) if tables.normal(name) in wanted}
        return data | self._known(names)

    def marks_header(self, columns: dict[int, str]) -> bool:
        """Whether a row that has these `columns` is a table's header."""
        if self._template:
            found = tuple(columns.values())
            return any(_match(name, found) or self._also_fields.get(name) in found for name in self._template.names)
        return bool(tables.PROMPT_COLUMNS & set(columns.values()))

    def missing(self, names: Sequence[str]) -> list[str]:
        return [name for name in self.required if not _match(name, (*(f"{{{n}}}" for n in (*names, *self.partition)),))]

    def check_columns(self, names: Sequence[str]) -> None:
        for name in self.missing(names):
            have, hint = [*names, *self.partition], f" {DOUBLE_IT}." * (name != self.id_column)
            raise UsageError(
                f"it has no column {name!r:.80}, only {have!r:.1000}.{suggestion(name, have) or hint}".rstrip(".")
            )
        for name in self.required:
            if len(same := _match(name, tuple(f"{{{column}}}" for column in names))) > 1:
                raise UsageError(f"it has {len(same)} columns named {name!r}")
        if not self.template:
            tables.check_columns(names, self.columns(names))
        for name in self.stray_options(names):
            if hint := tables.misspelling(name):
                raise UsageError(f"its column {name!r} is not an option.{hint} Rename or remove it")

    def of_object(self, row: Json) -> Json:
        """The fields of a JSON row that are read. Its keys are exact, except those that a flag names."""
        if not self.required:
            return used_fields(row)
        keys, values = list(row), list(row.values())
        for name in self.stray_options(keys):
            if hint := tables.misspelling(name):
                raise UsageError(f"The field {name!r:.80} is not an option.{hint}")
        named = {name: values[place] for place, name in self.columns(keys).items() if self.template or name[0] == "{"}
        return named if self.template else used_fields(row) | named

    def request_fields(self, fields: Json) -> Json:
        if self.required:
            # A folder's value stands alone here, so that another folder can't change the type of a row's id.
            cells = {f"{{{name}}}": tables.as_integer(value) for name, value in self.partition.items()}
            for name, known in self._also_fields.items():
                if known in fields or not _match(name, (*cells, *fields)):
                    cells[f"{{{name}}}"] = fields.get(known)
            cells |= {name: value for name, value in fields.items() if name[0] == "{"}
            fields = {name: value for name, value in fields.items() if name[0] != "{"}
            if self._template:
                fields["prompt"] = self._template.render(lambda name: _cell(name, cells))
            if self.id_column or _match("id", tuple(cells)):
                column = self.id_column or "id"
                fields |= {"custom_id" if is_openai(fields) else "id": _id(_cell(column, cells), column)}
        return fields

    def is_unfilled(self, prompt: Any) -> bool:
        """Whether a row's cells have added nothing but white space to the template."""
        return self._template is not None and "".join(prompt.split()) == self._words_of_template

    @cached_property
    def _words_of_template(self) -> str:
        assert self._template
        return "".join(self._template.render(lambda _: "").split())

    def as_chat(self, fields: Json) -> Json:
        """Called with a row's typed fields, or an OpenAI row's body."""
        if self.chat and isinstance(prompt := fields.get("prompt"), str) and prompt and not fields.get("messages"):
            fields = {**fields, "prompt": None, "messages": [{"role": "user", "content": prompt}]}
        if not self.system:
            return fields
        name = next((name for name in ("messages", "prompt") if _is_chat(fields.get(name))), None)
        if name is None and fields.get("prompt"):
            raise UsageError("The row's prompt is not a chat, so it can't take the system message.")
        return fields | {name: [{"role": "system", "content": self.system}, *fields[name]]} if name else fields


def _id(cell: Any, column: str) -> Any:
    if isinstance(cell, float) or type(cell) is int:
        return None if isinstance(cell, float) and math.isnan(cell) else cell
    return text if (text := cell_text(cell, column)).strip() else None


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


@lru_cache(maxsize=1024)
def _match(name: str, keys: tuple[str, ...]) -> list[str]:
    """The keys that a name stands for: as it is written, or failing that in any letter case."""
    exact = [key for key in keys if key == f"{{{name}}}"]
    return exact or [key for key in keys if tables.normal(key.strip("{}")) == tables.normal(name)]


def _cell(name: str, cells: Json) -> Any:
    if len(keys := _match(name, tuple(cells))) != 1:
        raise UsageError(f"The row has {'several fields' if keys else 'no field'} named {name!r:.80}.")
    return cells[keys[0]]
