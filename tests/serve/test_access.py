"""Which requests a server refuses for where they come from."""

import pytest

from tests.serve.local import Local

REQUESTS = {
    "a program": {},
    "by name": {"Host": "LocalHost:8000"},
    "over IPv6": {"Host": "[::1]:8000"},
    "a page": {"Origin": "https://pages.example"},
    "a local page": {"Origin": "http://127.0.0.1:1"},
    "a sandboxed page": {"Origin": "null"},
    "a rebound domain": {"Host": "pages.example:8000", "Origin": "http://pages.example:8000"},
    "another name": {"Host": "localhost.pages.example"},
    "a broken name": {"Host": "[::1"},
}
PAGES = {"a page", "a local page", "a sandboxed page"}
NAMES = {"a rebound domain", "another name", "a broken name"}


@pytest.mark.parametrize(
    ("given", "refused"), [({}, PAGES | NAMES), ({"allow_no_key": True}, PAGES), ({"api_key": "k"}, set())]
)
def test_with_no_key_web_pages_are_refused(llama, monkeypatch, given, refused):
    monkeypatch.delenv("RAYRESUME_API_KEY", raising=False)
    with Local(llama, **given) as server:
        for name, headers in REQUESTS.items():
            status = 403 if name in refused else 200
            assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1}, headers).status == status, name
            assert server.ask("/v1/files", headers=headers).status == status, name
            assert server.ask("/health", headers=headers).status == 200
