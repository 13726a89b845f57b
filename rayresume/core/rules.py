"""The edition of the rules by which a run turns its inputs into requests.

A run stores only the options that differ from their defaults. So when a default changes, a run that began before the
change keeps the old meaning, and its later rows agree with its first. docs/guarantees.md lists the editions.
"""

from rayresume.core.request import Json

FIRST_RULES = 1
CURRENT_RULES = 2


def rules_of(fields: Json) -> int:
    """The edition of the run whose run.json has these fields. With no fields, the run is new, and gets the latest."""
    if not fields:
        return CURRENT_RULES
    return fields.get("rules", FIRST_RULES)
