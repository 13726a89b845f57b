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
        return Input(
            *self.locations,
            format=self.format,
            encoding=self.encoding,
            storage_options=storage_options,
            job_options=options,
            prompting=self.prompting,
            limit=self.limit,
            keep_columns=self.keep_columns,
            rules=rules,
        )

    def check_apart(self, output: str | None = None, run_dir: str | os.PathLike[str] | None = None) -> None:
        """Refuse to write where the same command, when it is repeated, would look for rows."""
        if output and output != "-":
            self._check_not_read(output, f"The output {public_url(output)}")
        if run_dir is not None:
            root = public_url(os.fspath(run_dir)).rstrip("/")
            for key in (RUN, numbered(LOG, 0), numbered(RESULTS, 0), numbered(SNAPSHOTS, 0)):
                self._check_not_read(f"{root}/{key}", f"The run directory {root}")

    def _check_not_read(self, file: str, what: str) -> None:
        for given in self.locations:
            if would_include(given, self.format, file):
                raise UsageError(
                    f"{what} is inside the input {public_url(given)}, so it would be read as rows. "
                    "Put it elsewhere, or in a folder whose name starts with _."
                )

    def to_json(self, options: Json) -> Json:
        """The `batch` of run.json, which also has the job's options."""
        locations = [str(local_path(location) or public_url(location)) for location in self.locations]
        batch = {
            "input": locations if len(locations) > 1 else locations[0],
            "format": self.format,
            "encoding": self.encoding,
            "options": options,
        }
        optional = {"prompting": self.prompting.to_json(), "limit": self.limit, "keep_columns": self.keep_columns}
        return batch | {name: value for name, value in optional.items() if value}

    @classmethod
    def from_json(cls, batch: Json) -> Self:
        locations = batch["input"]
        return cls(
            locations=[locations] if isinstance(locations, str) else locations,
            format=batch["format"],
            encoding=batch["encoding"],
            prompting=Prompting(**batch.get("prompting", {})),
            limit=batch.get("limit"),
            keep_columns=batch.get("keep_columns", False),
        )
