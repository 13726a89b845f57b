"""Three batch jobs on natural text. Each has one long instruction, and rows of a few sentences.

There are two sets of texts, labels and schemas. Tune on "tuning" and report "held-out". The texts come with Python, and
are under its license: the language reference for the first set, and the standard library's docstrings for the second.
"""

import ast
import json
import random
import re
import sysconfig
from collections.abc import Callable
from functools import cache
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

Json = dict[str, Any]
Chat = list[dict[str, str]]

ROWS = 64
INSTRUCTION_TOKENS = {"label": 1000, "extract": 500, "write": 1500}
NEW_TOKENS = {"label": 16, "extract": 160, "write": 64}  # The first two are limits, which the answers end within.
ROW_CHARACTERS = range(200, 600)
_row_numbers = count(1000)


class Text(NamedTuple):
    label: str
    body: str

    @property
    def first_sentence(self) -> str:
        return re.split(r"(?<=\.) ", self.body)[0]


class Job(NamedTuple):
    instruction: str
    texts: list[str]
    new_tokens: int
    labels: list[str] | None = None
    schema: Json | None = None

    @property
    def ignores_eos(self) -> bool:
        return not (self.labels or self.schema)

    def chats(self, rows: int = ROWS) -> list[Chat]:
        """Each row begins with a number that no other has had, so that a cache can hold only the instruction."""
        system = {"role": "system", "content": self.instruction}
        return [[system, {"role": "user", "content": f"{next(_row_numbers)}. {text}"}] for text in self.texts[:rows]]


class TextSet(NamedTuple):
    about: str
    texts: Callable[[], list[Text]]
    fields: Json
    example: Callable[[Text], Json]  # a worked answer for those fields


def _reference() -> list[Text]:
    labels = {
        "specialnames": "special methods",
        "compound": "compound statements",
        "types": "built-in types",
        "debugger": "the debugger",
        "formatstrings": "string formatting",
    }
    return [Text(label, paragraph) for topic, label in labels.items() for paragraph in topics[topic].split("\n\n")]


def _docstrings() -> list[Text]:
    labels = {"asyncio": "concurrency", "email": "mail", "logging": "logs", "unittest": "testing", "xml": "markup"}
    texts = []
    for package, label in labels.items():
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    texts.append(Text(label, ast.get_docstring(node) or ""))
    return texts


def _short_text(length: int) -> Json:
    return {"type": "string", "maxLength": length}


SETS = {
    "tuning": TextSet(
        about="a paragraph of Python's language reference",
        texts=_reference,
        fields={
            "subject": _short_text(30),
            "first_word": _short_text(15),
            "audience": {"enum": ["beginners", "experts"]},
            "sentences": {"type": "integer", "minimum": 1, "maximum": 20},
            "quotes_code": {"type": "boolean"},
            "mentions_errors": {"type": "boolean"},
        },
        example=lambda text: {
            "subject": text.label,
            "first_word": text.body.split()[0][:15],
            "audience": "experts" if "__" in text.body else "beginners",
            "sentences": text.body.count(". ") + 1,
            "quotes_code": '"' in text.body,
            "mentions_errors": "Error" in text.body,
        },
    ),
    "held-out": TextSet(
        about="a docstring from Python's standard library",
        texts=_docstrings,
        fields={
            "area": {"enum": ["concurrency", "mail", "logs", "testing", "markup"]},
            "opening": _short_text(40),
            "returns_a_value": {"type": "boolean"},
            "words": {"type": "integer", "minimum": 1, "maximum": 200},
            "can_raise": {"type": "boolean"},
            "last_word": _short_text(20),
        },
        example=lambda text: {
            "area": text.label,
            "opening": " ".join(text.body.split()[:4])[:40],
            "returns_a_value": "return" in text.body.lower(),
            "words": len(text.body.split()),
            "can_raise": "raise" in text.body.lower(),
            "last_word": text.body.split()[-1][:20],
        },
    ),
}


@cache
def jobs(model: str, set_name: str) -> dict[str, Job]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    text_set = SETS[set_name]
    cleaned = {Text(label, " ".join(body.split())) for label, body in text_set.texts()}
    texts = sorted(text for text in cleaned if len(text.body) in ROW_CHARACTERS)
    random.Random(0).shuffle(texts)
    rows = [text.body for text in texts[:ROWS]]
    labels = sorted({text.label for text in texts})
    schema = {
        "type": "object",
        "properties": text_set.fields,
        "required": list(text_set.fields),
        "additionalProperties": False,
    }

    def instruction(name: str, task: str, answer: Callable[[Text], str]) -> str:
        """The task, and then worked examples until it is long enough."""
        written = f"Each message is {text_set.about}. {task} Here are some examples."
        for text in texts[ROWS:]:
            longer = f"{written}\n\nMessage: {text.body}\nAnswer: {answer(text)}"
            if len(tokenizer.encode(longer)) <= INSTRUCTION_TOKENS[name]:
                written = longer
        return written

    label = instruction("label", f"Answer with its topic, one of: {', '.join(labels)}.", lambda text: text.label)
    extract = instruction("extract", "Describe it in JSON.", lambda text: json.dumps(text_set.example(text)))
    write = instruction("write", "Say what it is about, in plain words.", lambda text: text.first_sentence)
    return {
        "label": Job(label, rows, NEW_TOKENS["label"], labels=labels),
        "extract": Job(extract, rows, NEW_TOKENS["extract"], schema=schema),
        "write": Job(write, rows, NEW_TOKENS["write"]),
    }
