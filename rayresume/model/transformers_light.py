"""The uses of private transformers names that need no torch, so a driver can have them."""

import threading
from contextvars import ContextVar
from datetime import datetime
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from transformers.utils import import_utils
from transformers.utils.chat_template_utils import _compile_jinja_template
from transformers.utils.import_utils import create_import_structure_from_path

_patching = threading.Lock()
_template_time: ContextVar[datetime] = ContextVar("template_time")


def apply_chat_template_at(now: datetime, tokenizer: Any, messages: list[Any], **keywords: Any) -> str:
    """With `now` behind the template's `strftime_now`. A function can't be passed in, as keywords become plain data."""
    template = _compile_jinja_template(tokenizer.get_chat_template(tools=keywords.get("tools")))  # it is cached
    template.globals["strftime_now"] = _strftime_now
    token = _template_time.set(now)
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **keywords)
    finally:
        _template_time.reset(token)


def _strftime_now(format: str) -> str:
    return _template_time.get(datetime.now()).strftime(format)


@cache
def import_models() -> None:
    """Import the package `transformers.models`, without reading every model's source for a second time.

    Importing `transformers` has just done so, and has cached the result under another name for the same folder.
    """
    folder = Path(transformers.__file__).parent / "models"

    def scan(path: str | Path) -> Any:
        return create_import_structure_from_path(folder if Path(path) == folder / "__init__.py" else path)

    with _patching, mock.patch.object(import_utils, "create_import_structure_from_path", scan):
        import_module("transformers.models")
