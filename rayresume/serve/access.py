"""Decides who may use a server.

A server with an API key serves whoever sends that key. One with no key serves the programs on its own machine, but
no web page.
"""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from rayresume.errors import UsageError
from rayresume.serve.config import API_KEY, ServerConfig
from rayresume.serve.errors import HttpError

REMEDY = f"Set {API_KEY} for the server, or let anyone use it with --allow-no-key (allow_no_key in a Serve config)."


def is_local_only(config: ServerConfig) -> bool:
    return config.api_key is None and not config.allow_no_key


def check_listening(config: ServerConfig, host: str) -> None:
    """Refuse to serve other machines with no key. `host` is the address that Serve's proxy listens on."""
    if is_local_only(config) and not _is_loopback(host):
        raise UsageError(f"There is no API key, so whoever can reach {host} could use the model. {REMEDY}")


def check_request(config: ServerConfig, headers: Headers) -> None:
    """Raise 401 or 403 if the sender of these headers may not use the server."""
    if config.api_key is None:
        _check_not_from_a_page(config, headers)
    else:  # A browser never adds the key by itself, so a page that lacks it gets nowhere.
        _check_key(config.api_key.get_secret_value(), headers)


def _check_key(key: str, headers: Headers) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    matches = hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
    if not matches or scheme.lower() != "bearer":
        raise HttpError(401, "Send the server's API key as 'Authorization: Bearer KEY'.", code="invalid_api_key")


def _check_not_from_a_page(config: ServerConfig, headers: Headers) -> None:
    """A browser names the page in `Origin`. A page that points its own domain at loopback shows that in `Host`."""
    host = headers.get("host", "localhost").lower()
    origin = headers.get("origin")
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        message = f"A server with no API key refuses requests from other web pages. Set {API_KEY} for the server."
        raise HttpError(403, message, code="forbidden_origin")
    if is_local_only(config) and not _names_this_machine(host):
        message = f"A server with no API key answers only to localhost, not to {host!r:.80}. {REMEDY}"
        raise HttpError(403, message, code="forbidden_host")


def _names_this_machine(host_header: str) -> bool:
    try:
        name = urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return False
    return _is_loopback(name) or name == "0.0.0.0"  # A client that connects to 0.0.0.0 reaches loopback.


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
