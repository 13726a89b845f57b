"""What a batch job reads, and how. run.json keeps this, so that `export` can read the input the same way."""

import os
from dataclasses import dataclass, field
from typing import Any, Self

from rayresume.core.request import Json
from rayresume.core.rules import CURRENT_RULES
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.entrypoints.batch.reading.locations import would_include
from rayresume.entrypoints.batch.reading.prompting import Prompting
from rayresume.errors import UsageError
from rayresume.journal.format import LOG, RESULTS, RUN, SNAPSHOTS, numbered
from rayresume.storage.names import public_url
from rayresume.storage.urls import local_path


@dataclass(frozen=True)
class InputSpec:
    locations: list[str]
    format: str | None = None
    encoding: str | None = None
    prompting: Prompting = field(default_factory=Prompting)
    limit: int | None = None
    keep_columns: bool = False

    def open(self, options: Json, storage_options: dict[str, Any] | None, rules: int = CURRENT_RULES) -> Input:
        how = {name: value for name, value in vars(self).items() if name != "locations"}
        return Input(*self.locations, storage_options=storage_options, job_options=options, rules=rules, **how)

    def check_apart(self, output: str | None = None, run_dir: str | os.PathLike[str] | None = None) -> None:
        """Refuse to write where the same command, when it is repeated, would look for rows."""
        written = [("output", output, output)] if output and output != "-" else []
        if run_dir is not None:
            root = public_url(os.fspath(run_dir)).rstrip("/")
            keys = (RUN, *(numbered(folder, 0) for folder in (LOG, RESULTS, SNAPSHOTS)))
            written += [("run directory", root, f"{root}/{key}") for key in keys]
        for what, name, file in written:
            for given in self.locations:
                if would_include(given, self.format, file):
                    raise UsageError(
                        f"The {what} {public_url(name)} is inside the input {public_url(given)}, so it would be read "
                        "as rows. Put it elsewhere, or in a folder whose name starts with _."
                    )

    def to_json(self, options: Json) -> Json:
        where = [str(local_path(location) or public_url(location)) for location in self.locations]
        given = {"input": where if len(where) > 1 else where[0], "format": self.format, "encoding": self.encoding}
        optional = {"prompting": self.prompting.to_json(), "limit": self.limit, "keep_columns": self.keep_columns}
        return given | {"options": options} | {name: value for name, value in optional.items() if value}

    @classmethod
    def from_json(cls, batch: Json) -> Self:
        where, prompting = batch["input"], Prompting(**batch.get("prompting", {}))
        optional = batch.get("limit"), batch.get("keep_columns", False)
        return cls(
            [where] if isinstance(where, str) else where, batch["format"], batch["encoding"], prompting, *optional
        )
