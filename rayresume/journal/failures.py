"""A run's failed requests, counted by cause."""

import re
from dataclasses import dataclass, field

from rayresume.core.request import Json

MAX_CAUSES, MAX_MESSAGE = 32, 300
PLACE = re.compile(r"^line \d+( of .*?)?: ")
PARTICULARS = re.compile(r"""(?<!\w)'[^']*'?|"[^"]*"?|-?\d[\d,.]*|(?<==).*?(?=: )| of \S+\.$""")


@dataclass
class Failures:
    """Errors that differ only in their numbers and quoted values have one cause. The first of each stands for it."""

    causes: dict[str, Json] = field(default_factory=dict)

    def add(self, request: int, error: str, source: Json | None) -> None:
        message = PLACE.sub("", error).partition("\n")[0][:MAX_MESSAGE]
        if (key := PARTICULARS.sub("", message)) in self.causes or len(self.causes) < MAX_CAUSES:
            this = {
                "error": message,
                "request": request,
                **{name: (source or {}).get(name) for name in ("line", "file")},
            }
            cause = self.causes.get(key, this | {"count": 0})
            self.causes[key] = (this if request < cause["request"] else cause) | {"count": cause["count"] + 1}

    def by_count(self, total: int) -> list[Json]:
        """The commonest first. A last one with no `error` has the rest of `total`."""
        causes = sorted(self.causes.values(), key=lambda cause: (-cause["count"], cause["request"]))
        rest = total - sum(cause["count"] for cause in causes)
        return causes + [dict.fromkeys(("error", "request", "line", "file")) | {"count": rest}] * (rest > 0)
