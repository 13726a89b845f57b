"""Which of a row's cells are read, and how they become the fields of a request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from rayresume.core.request import Json
from rayresume.core.validation import suggestion
from rayresume.entrypoints.batch.reading import tables
from rayresume.entrypoints.batch.reading.rows import is_openai, used_fields
from rayresume.entrypoints.batch.reading.template import DOUBLE_IT, Template, cell_text
from rayresume.errors import UsageError


@dataclass(frozen=True)
class Prompting:
    """What the flags say about making a prompt from a row.

    Most cells are read for what their column is called, such as `prompt` or `temperature`, and that is their key.
    A cell that a template or `id_column` names is read as data. Its key is its column's name in braces: `{column}`.
    """

    template: str | None = None
    system: str | None = None
    chat: bool = False  # A text prompt becomes a user's message.
    id_column: str | None = None
    partition: Json = field(default_factory=dict)  # the cells that a file's path gives all its rows

    def to_json(self) -> Json:
        flags = {"template": self.template, "system": self.system, "chat": self.chat, "id_column": self.id_column}
        return {name: value for name, value in flags.items() if value}

    @cached_property
    def _template(self) -> Template | None:
        return None if self.template is None else Template(self.template)

    @cached_property
    def required(self) -> list[str]:
        """The columns that the flags name."""
        names = list(self._template.names) if self._template else []
        if self.id_column:
            names.append(self.id_column)
        return names

    @cached_property
    def _also_fields(self) -> dict[str, str]:
        """The required columns that are also read for what they are called, each with the field that it is read as."""
        return {name: known for name in self.required for known in self._known([name]).values()}

    def _known(self, names: Sequence[str]) -> dict[int, str]:
        """The columns that are read for what they are called, by position."""
        known = tables.option_columns(names) if self.template else tables.known_columns(names)
        if self.id_column:
            return {place: name for place, name in known.items() if name not in ("id", "custom_id")}
        return known

    def stray_options(self, names: Sequence[str]) -> list[str]:
        """The columns that have the prefix of an option, but are no option, and that no flag names."""
        prefixed = [name for name in names if tables.normal(name).startswith(tables.PREFIX)]
        return [name for name in prefixed if not self.columns([name])]

    def columns(self, names: Sequence[str]) -> dict[int, str]:
        """The fields of a table that are read, by position."""
        wanted = {tables.normal(name) for name in self.required}
        if self.template:
            wanted.add("id")
        data = {place: _data_key(name) for place, name in enumerate(names) if tables.normal(name) in wanted}
        return data | self._known(names)

    def marks_header(self, columns: dict[int, str]) -> bool:
        """Whether a row that has these `columns` is a table's header."""
        if self._template:
            keys = tuple(columns.values())
            return any(_match(name, keys) or self._also_fields.get(name) in keys for name in self._template.names)
        return bool(tables.PROMPT_COLUMNS & set(columns.values()))

    def missing(self, names: Sequence[str]) -> list[str]:
        """The required columns that a file with these columns lacks."""
        keys = tuple(_data_key(name) for name in (*names, *self.partition))
        return [name for name in self.required if not _match(name, keys)]

    def check_columns(self, names: Sequence[str]) -> None:
        """Refuse a table whose columns don't fit the flags."""
        missing = self.missing(names)
        if missing:
            name = missing[0]
            present = [*names, *self.partition]
            hint = suggestion(name, present)
            if not hint and name != self.id_column:
                hint = f" {DOUBLE_IT}."
            raise UsageError(f"it has no column {name!r:.80}, only {present!r:.1000}.{hint}".rstrip("."))
        keys = tuple(map(_data_key, names))
        for name in self.required:
            count = len(_match(name, keys))
            if count > 1:
                raise UsageError(f"it has {count} columns named {name!r}")
        if not self.template:
            tables.check_columns(names, self.columns(names))
        for name in self.stray_options(names):
            hint = tables.misspelling(name)
            if hint:
                raise UsageError(f"its column {name!r} is not an option.{hint} Rename or remove it")

    def of_object(self, row: Json) -> Json:
        """The fields of a JSON row that are read. Its keys are exact, except those that a flag names."""
        if not self.required:
            return used_fields(row)
        keys = list(row)
        for name in self.stray_options(keys):
            hint = tables.misspelling(name)
            if hint:
                raise UsageError(f"The field {name!r:.80} is not an option.{hint}")
        named = {name: row[keys[place]] for place, name in self.columns(keys).items()}
        if self.template:
            return named
        data = {name: value for name, value in named.items() if name[0] == "{"}
        return used_fields(row) | data

    def request_fields(self, fields: Json) -> Json:
        """Replace the cells that are read as data with the prompt and the id that they make."""
        if not self.required:
            return fields
        cells = self._data_cells(fields)
        fields = {name: value for name, value in fields.items() if name[0] != "{"}
        if self._template:
            fields["prompt"] = self._template.render(lambda name: _cell(name, cells))
        if self.id_column or _match("id", tuple(cells)):
            column = self.id_column or "id"
            id_field = "custom_id" if is_openai(fields) else "id"
            fields[id_field] = _id(_cell(column, cells), column)
        return fields

    def _data_cells(self, fields: Json) -> Json:
        """All the cells that a template or `id_column` may name."""
        # A folder's value is made an integer by itself here, so that another folder can't change the type of an id.
        cells = {_data_key(name): tables.as_integer(value) for name, value in self.partition.items()}
        for name, known in self._also_fields.items():
            if known in fields or not _match(name, (*cells, *fields)):
                cells[_data_key(name)] = fields.get(known)
        cells |= {name: value for name, value in fields.items() if name[0] == "{"}
        return cells

    def is_unfilled(self, prompt: Any) -> bool:
        """Whether a row's cells have added nothing but white space to the template."""
        return self._template is not None and "".join(prompt.split()) == self._words_of_template

    @cached_property
    def _words_of_template(self) -> str:
        assert self._template
        return "".join(self._template.render(lambda _: "").split())

    def as_chat(self, fields: Json) -> Json:
        """Apply `chat` and `system` to a row's typed fields, or to the body of an OpenAI row."""
        prompt = fields.get("prompt")
        if self.chat and isinstance(prompt, str) and prompt and not fields.get("messages"):
            fields = {**fields, "prompt": None, "messages": [{"role": "user", "content": prompt}]}
        if not self.system:
            return fields
        for name in ("messages", "prompt"):
            if _is_chat(fields.get(name)):
                return fields | {name: [{"role": "system", "content": self.system}, *fields[name]]}
        if fields.get("prompt"):
            raise UsageError("The row's prompt is not a chat, so it can't take the system message.")
        return fields


def _data_key(column: str) -> str:
    return "{" + column + "}"


def _id(cell: Any, column: str) -> Any:
    """The id in a cell: a number, text, or None if the cell is empty."""
    if isinstance(cell, float):
        return None if math.isnan(cell) else cell
    if type(cell) is int:
        return cell
    text = cell_text(cell, column)
    return text if text.strip() else None


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


@lru_cache(maxsize=1024)
def _match(name: str, keys: tuple[str, ...]) -> list[str]:
    """The keys that a name stands for: as it is written, or failing that in any letter case."""
    exact = [key for key in keys if key == _data_key(name)]
    return exact or [key for key in keys if tables.normal(key.strip("{}")) == tables.normal(name)]


def _cell(name: str, cells: Json) -> Any:
    keys = _match(name, tuple(cells))
    if not keys:
        raise UsageError(f"The row has no field named {name!r:.80}.")
    if len(keys) > 1:
        raise UsageError(f"The row has several fields named {name!r:.80}.")
    return cells[keys[0]]
