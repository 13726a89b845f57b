"""The files that hold a job's template, system message and schema."""

import io
import json
from pathlib import Path

from rayresume.errors import UsageError

MAX_TEXT_BYTES = 8 << 20


def read_text(flag: str, path: str) -> str:
    """Read a small text file, in any encoding that an editor saves by default. `flag` is named in errors."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
        if len(data) > MAX_TEXT_BYTES:
            raise UsageError(f"{flag}: {path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes.")
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise UsageError(f"{flag} takes a file, and {path!r:.80} can't be read: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{flag}: {path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{flag}: {path} is not text, but a binary file.")
    return text
