"""The adapter that an OpenAI row chooses with its `model`, as it would on the server."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from rayresume.core.request import Json
from rayresume.core.rules import edition, rules_of
from rayresume.entrypoints.batch.reading.rows import Row


@dataclass(frozen=True)
class ModelNames:
    """The names that a row's `model` may have in one job."""

    base: str
    adapters: Collection[str]
    default_adapter: str | None  # from the job's options

    @classmethod
    def of_run(cls, fields: Json) -> Self:
        """Read the names from run.json. Under the first rules, a row's `model` is ignored."""
        identity = fields["identity"]
        adapters = list(identity["adapters"]) if edition(rules_of(fields)).rows_choose_adapters else []
        return cls(base=fields["model"], adapters=adapters, default_adapter=identity["options"].get("adapter"))

    def answering(self, row: Row) -> str:
        """The `model` of the row's response."""
        name = row.call.body.model if row.call else None
        return name if name and name in self.adapters else self.base

    def applied(self, row: Row) -> Row:
        """The row with the adapter that it names. An unknown name fails the row, unless it has an adapter anyway."""
        if not (self.adapters and row.call and row.request):
            return row
        name = row.call.body.model
        if name in self.adapters:
            return row.with_option("adapter", name)
        is_base = name is None or _last_part(name) == _last_part(self.base)
        if is_base or self.default_adapter or row.request.options.get("adapter"):
            return row
        known = ", ".join([_last_part(self.base), *self.adapters])
        return replace(row, request=None, error=f"{row.place}: Unknown model {name!r:.80}. This job has {known}.")


def _last_part(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2]
