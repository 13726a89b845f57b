"""Rules that all stores share: which keys are valid, and what may be printed."""

import os
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from rayresume.errors import StoreRefusedError, UsageError

TEMPORARY = ".rayresume-tmp-"

_SECRET_NAME = re.compile(r"key|secret|token|passw|passphrase|credential|auth|signature|connection_string", re.I)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
_URL_PASSWORD = re.compile(
    r"""
    (?<=://) (?!\[) [^\s/:?]* :  # a user name, which may be an email address. A bracket starts an IPv6 host.
    (?! \d+[/?] )                # not a port
    (?! :\w+:// )                # not the next part of a chained URL
    (\S*) @                      # the password, which may hold any character
    """,
    re.VERBOSE,
)
_URL_USER = re.compile(r"(?<=://)[^\s/?]+@")
# On the web, a login with no password is a token. Elsewhere it is part of the address, as in abfs://container@account.
_WEB_TOKEN = re.compile(r"(https?://)[^\s/?]+@", re.I)
_URL_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]+")


def checked(key: str) -> str:
    """Return a key if it is valid. Keys can come from stored objects, so none may lead out of the root."""
    if "\0" in key or any(part in ("", ".", "..") or part.startswith(TEMPORARY) for part in key.split("/")):
        raise UsageError(f"{key!r} is not a valid key: it must be a plain relative path.")
    return key


def folder(prefix: str) -> str:
    """A folder's name in the form that its keys start with: empty for the root, and otherwise with one slash after."""
    if not prefix:
        return ""
    return checked(prefix.removesuffix("/")) + "/"


def temporary_name() -> str:
    return TEMPORARY + secrets.token_hex(8)


def needs_single_writer(url: str) -> StoreRefusedError:
    return StoreRefusedError(
        f"{url} has no atomic create-if-absent, so it can't keep two drivers apart. "
        'If only one process writes there, pass storage_options={"single_writer": True}.'
    )


def public_url(url: str) -> str:
    """The URL without its credentials and its query. A local path comes back as it is."""
    if "://" not in url:
        return url
    without_login = _WEB_TOKEN.sub(r"\1", _URL_PASSWORD.sub("", url))
    protocol, _, rest = without_login.partition("://")
    return f"{protocol}://{rest.partition('?')[0]}"


def redact(text: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """Hide URL logins, query strings, and the credentials found in `storage_options` or the environment."""
    known = set(_secrets(storage_options, is_secret=False))
    known.update(os.environ.get(name, "") for name in _SECRET_VARIABLES)
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= 4:  # Hiding "a" would reveal it, and leave nothing to read.
            text = text.replace(secret, "***")
    text = _URL_PASSWORD.sub("***@", text)
    text = _URL_USER.sub("***@", text)
    return _URL_QUERY.sub(r"\1?***", text)


def _secrets(value: Any, is_secret: bool) -> Iterator[str]:
    """The secrets in nested options: each string under a name that suggests one, and each password in a URL."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            has_secret_name = bool(_SECRET_NAME.search(str(name)))
            yield from _secrets(item, is_secret or has_secret_name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, is_secret)
    elif isinstance(value, str):
        if is_secret:
            yield value
        else:
            yield from _URL_PASSWORD.findall(value)
