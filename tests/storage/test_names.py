"""What may be shown or stored of a URL."""

import pytest

from rayresume.storage.names import public_url, redact


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://SECRET@host/model", "https://host/model"),
        ("HTTP://SECRET@host:8000/a@b", "HTTP://host:8000/a@b"),
        ("https://SECRET:@host", "https://host"),
        ("https://me@example.com:SECRET@host/model", "https://host/model"),
        ("ftp://me:a/b?SECRET@host/model", "ftp://host/model"),
        ("https://host:8000?user=a@b&sig=SECRET", "https://host:8000"),
        ("https://[::1]:8000/model?user=a@b&sig=SECRET", "https://[::1]:8000/model"),
        ("zip://rows.csv::https://SECRET@host/a.zip?sig=SECRET", "zip://rows.csv::https://host/a.zip"),
    ],
)
def test_credentials_are_neither_stored_nor_shown(url, public):
    assert public_url(url) == public
    assert "SECRET" not in redact(f"Could not read '{url}' today.")


@pytest.mark.parametrize("location", ["abfs://container@account.example/run", "sftp://me@host/run", "a?b@c/run"])
def test_what_is_needed_to_open_a_location_again_stays(location):
    assert public_url(location) == location


def test_a_query_goes_whole_and_no_message_shows_a_login():
    assert public_url("https://host/model?name=it's&sig=SECRET") == "https://host/model"
    assert redact("s3://SECRET@bucket/run") == "s3://***@bucket/run"
