"""What a table's columns and cells mean."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from rayresume.core.options import CONSTRAINTS, TEMPLATE_OPTIONS, Options
from rayresume.core.validation import invalid, suggestion
from rayresume.entrypoints.batch.reading import json_files
from rayresume.errors import UsageError
from rayresume.inputs.fields import OPTION_NAMES

log = logging.getLogger("rayresume")

PROMPT_COLUMNS = {"prompt", "messages", "body"}
OR_TEMPLATE = "A --template can build the prompt from any columns"
# Tables often have data under these names, so as options they need the prefix.
PREFIX = "option."
PREFIXED = {
    *CONSTRAINTS,
    *TEMPLATE_OPTIONS,
    "tool_choice",
    "parallel_tool_calls",
    "parse_response",
    "token_type_ids",
    "max_attention_window_size",
    "sink_token_length",
    "num_draft_tokens",
}
# The option that each column's name stands for
OPTION_COLUMNS = {name: name for name in OPTION_NAMES - PREFIXED} | {PREFIX + name: name for name in OPTION_NAMES}
TEXT_OPTIONS = ("regex", "grammar", "json_schema")
REAL_OPTIONS = {name for name, field in Options.model_fields.items() if field.annotation is float}
# How tools write an empty cell. The second kind could be meant as text, such as a stop string.
NOT_AVAILABLE = {"nan", "n/a", "#n/a"}
NO_NUMBER = {"na", "null", "none", "\\n", "-"}
LIST_OF_TEXTS = re.compile(r"""\[\s*["'\]]""")
DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
INTEGER = re.compile("0|-?[1-9][0-9]{0,17}")
THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


@lru_cache(maxsize=4096)
def normal(name: str) -> str:
    """A column's name in lower case, without quotes around it, and with underscores between its words."""
    return re.sub(r"[\s-]+", "_", name.strip().strip("#\"'").strip().lower())


def as_integer(cell: Any) -> Any:
    """The cell as an integer, but only if that integer would be written as the same text again."""
    return int(cell) if isinstance(cell, str) and INTEGER.fullmatch(cell) else cell


def known_columns(names: Sequence[str]) -> dict[int, str]:
    """The fields that we read, by position."""
    plain = list(map(normal, names))
    is_openai = "body" in plain and "prompt" not in plain and "messages" not in plain
    if is_openai:
        known = {name: name for name in ("custom_id", "method", "url", "body")}
    else:
        known = {name: name for name in ("id", "custom_id", "prompt", "messages")} | OPTION_COLUMNS
    return {place: known[name] for place, name in enumerate(plain) if name in known}


def option_columns(names: Sequence[str]) -> dict[int, str]:
    """The options whose columns have the prefix, by position."""
    prefixed = {place: name for place, name in enumerate(map(normal, names)) if name.startswith(PREFIX)}
    return {place: name.removeprefix(PREFIX) for place, name in prefixed.items() if name in OPTION_COLUMNS}


def check_columns(names: Sequence[str], used: dict[int, str]) -> None:
    """Refuse a table that can't be read without a template. `used` has the fields that are read, by position."""
    if not PROMPT_COLUMNS & set(used.values()):
        raise UsageError(f"it has no column named prompt or messages, only {list(names)!r:.200}. {OR_TEMPLATE}")
    for name in used.values():
        if list(used.values()).count(name) > 1:
            raise UsageError(f"it has two columns named {name!r}")
    for place, name in enumerate(names):
        if place in used:
            continue
        if "body" in used.values() and normal(name) in OPTION_COLUMNS:
            raise UsageError(f"it has the option {name!r} beside a body, and no prompt. {OR_TEMPLATE}")
        hint = misspelling(name)
        if hint:
            raise UsageError(f"its column {name!r} is not an option.{hint} Rename or remove it")


@lru_cache(maxsize=1024)
def misspelling(name: str) -> str:
    """A hint, if a name is nearly that of an option."""
    name = normal(name)
    candidates = OPTION_COLUMNS if name.startswith(PREFIX) else OPTION_NAMES - PREFIXED
    return suggestion(name, candidates, cutoff=0.82)


def warn_of_ignored(names: list[str], are_kept: bool) -> None:
    if names and not are_kept:
        listed = ", ".join(map(repr, names))
        log.warning("Ignoring the input's columns %.200s. --keep-columns carries them into the output.", listed)
    for name in sorted(PREFIXED.intersection(map(normal, names))):
        log.warning("If the column %r is meant as the option, name it %s.", name, PREFIX + name)


def distinct(names: Sequence[str]) -> list[str]:
    """A different name for each column. One that has no name, or an earlier column's, gets its position added."""
    chosen: dict[str, None] = {}
    for place, name in enumerate(names, 1):
        while not name.strip() or name in chosen:
            name = f"{name.strip() or 'column'}_{place}"
        chosen[name] = None
    return list(chosen)


def typed(name: str, cell: Any) -> Any:
    """What a table's cell stands for. Text in an option's column may be a number or JSON."""
    if not isinstance(cell, str) or name in ("prompt", "id", "custom_id"):
        return cell
    text = cell.strip()
    if text.lower() in NOT_AVAILABLE:
        return None
    if name in ("stop", "stop_strings"):
        return json_files.parse(text) if LIST_OF_TEXTS.match(text) else cell
    if name in TEXT_OPTIONS:
        return cell
    if name in ("adapter", "reasoning_effort") or (name == "tool_choice" and not text.startswith("{")):
        return text
    if text.startswith(("[", "{")):
        return json_files.parse(text)
    if name not in OPTION_NAMES:
        return text
    return _number(name, text)


def _number(name: str, text: str) -> Any:
    """Read an option's number as a spreadsheet may write it. An integer stays text, and is converted later."""
    text = "".join(unicodedata.normalize("NFKC", text).split())
    if THOUSANDS.fullmatch(text) and ("," in text or name not in REAL_OPTIONS):
        raise invalid(name, text, "the separator could mark decimals or thousands. Write it like 1000 or 0.5")
    number = text.replace(",", ".")
    if DECIMAL.fullmatch(number) and not number.lstrip("+-").isdigit():
        if name == "seed" and abs(float(number)) >= 10**15:
            raise invalid(name, text, "a spreadsheet has rounded it. Store the column as text")
        return float(number)
    return None if text.lower() in NO_NUMBER else text
