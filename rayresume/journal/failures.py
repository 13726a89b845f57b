"""A run's failed requests, counted by cause."""

import re
from dataclasses import dataclass, field

from rayresume.core.request import Json

MAX_CAUSES = 32
MAX_MESSAGE = 300  # characters
# The start of an error that says where the row is in its file.
PLACE = re.compile(r"^line \d+( of .*?)?: ")
# The parts of an error that differ from row to row: quoted values, numbers, a setting's value, and a name at the end.
PARTICULARS = re.compile(r"""(?<!\w)'[^']*'?|"[^"]*"?|-?\d[\d,.]*|(?<==).*?(?=: )| of \S+\.$""")


@dataclass
class Failures:
    """Errors that differ only in their numbers and quoted values have one cause.

    The earliest request with a cause is kept as its example.
    """

    causes: dict[str, Json] = field(default_factory=dict)  # by the message without its particulars

    def add(self, request: int, error: str, source: Json | None) -> None:
        first_line = PLACE.sub("", error).partition("\n")[0]
        message = first_line[:MAX_MESSAGE]
        key = PARTICULARS.sub("", message)
        known = self.causes.get(key)
        if known is None and len(self.causes) >= MAX_CAUSES:
            return
        source = source or {}
        example = {"error": message, "request": request, "line": source.get("line"), "file": source.get("file")}
        count = 1
        if known is not None:
            count += known["count"]
            if known["request"] <= request:
                example = known
        self.causes[key] = example | {"count": count}

    def by_count(self, total: int) -> list[Json]:
        """The causes, the commonest first. If they add up to less than `total`, one with no `error` has the rest."""
        causes = sorted(self.causes.values(), key=lambda cause: (-cause["count"], cause["request"]))
        rest = total - sum(cause["count"] for cause in causes)
        if rest > 0:
            causes.append({"error": None, "request": None, "line": None, "file": None, "count": rest})
        return causes
