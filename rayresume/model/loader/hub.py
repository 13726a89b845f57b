"""A model's files on the Hugging Face Hub, pinned to a commit and kept in the Hub's own cache."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm

from rayresume.errors import ModelError, StoreError
from rayresume.model.loader.files import Files
from rayresume.storage.retry import Retrier

T = TypeVar("T")
log = logging.getLogger("rayresume")

TIMEOUT = 10.0
UNREACHABLE = (httpx2.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)


class _NoBar(tqdm):
    """A progress bar that shows nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


@dataclass(frozen=True)
class HubFiles(Files):
    """The files of one commit of a repository."""

    repo: str
    commit: str

    @property
    def name(self) -> str:
        return self.repo

    def path(self, file: str) -> Path:
        cached = self._cached(file)
        if cached:
            return cached
        log.debug("Downloading %s of %s", file, self.repo)
        download = partial(hub.hf_hub_download, self.repo, file, revision=self.commit, tqdm_class=_NoBar)
        return Path(_retrying(self._fetch, file, download))

    def size(self, file: str) -> int:
        if self._cached(file):
            return super().size(file)
        metadata = _retrying(self._fetch, file, partial(hub.get_hf_file_metadata, self._url(file), timeout=TIMEOUT))
        return metadata.size or super().size(file)

    def peek(self, file: str, start: int, stop: int) -> bytes:
        def read_range() -> bytes | None:
            headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
            with hub.get_session().stream("GET", self._url(file), headers=headers, timeout=TIMEOUT) as response:
                hf_raise_for_status(response)
                return response.read() if response.status_code == 206 else None  # a mirror may ignore the range

        if not self._cached(file):
            data = _retrying(self._fetch, file, read_range)
            if data is not None:
                return data
        return super().peek(file, start, stop)

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self.repo, file, revision=self.commit)

    def _cached(self, file: str) -> Path | None:
        path = _cache(self.repo) / "snapshots" / self.commit / file
        return path if path.is_file() else None

    def _fetch(self, file: str, request: Callable[[], T]) -> T:
        """Make one request for a file. A failure that may pass is a `StoreError`, and any other a `ModelError`."""
        try:
            return request()
        except errors.GatedRepoError:
            raise _gated(self.repo) from None
        except errors.RepositoryNotFoundError:
            raise _unknown(self.repo) from None
        except errors.RemoteEntryNotFoundError:
            raise self.error(file, "is missing") from None
        except (httpx2.HTTPError, OSError, RuntimeError) as error:  # A Xet download raises RuntimeError.
            answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
            if isinstance(answer, errors.HfHubHTTPError) and answer.response.status_code in (401, 403):
                raise self.error(file, f"was refused ({_reason(answer)}). Check that HF_TOKEN may read it") from None
            if hub.is_offline_mode():
                raise self.error(file, "is not in this node's cache, and HF_HUB_OFFLINE is set") from None
            raise StoreError(f"{file} of {self.repo} could not be downloaded: {_reason(error)}.") from error


def pin(repo: str, revision: str | None, needed: Sequence[Sequence[str]]) -> tuple[HubFiles, set[str]]:
    """The commit that `revision` means now, and its files.

    If the Hub can't be asked, the cached commit is used, provided that it has a file from each group in `needed`.
    """
    return _retrying(_pin, repo, revision, needed)


def _retrying(call: Callable[..., T], *args: Any) -> T:
    return Retrier(Files.RETRY_SECONDS, min_attempts=3).blocking(call, *args)


def _pin(repo: str, revision: str | None, needed: Sequence[Sequence[str]]) -> tuple[HubFiles, set[str]]:
    try:
        info = hub.HfApi().model_info(repo, revision=revision, timeout=TIMEOUT)
    except errors.GatedRepoError:
        raise _gated(repo) from None
    except errors.HFValidationError:
        raise _unknown(repo) from None
    except (errors.HfHubHTTPError, *UNREACHABLE) as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status != 404:
            cached = _pin_from_cache(repo, revision, needed)
            if cached:
                log.debug("Using the cached %s: %s", repo, _reason(error))
                return cached
        if status == 404 and revision and not isinstance(error, errors.RepositoryNotFoundError):
            raise ModelError(f"{repo} has no revision {revision!r} on the Hugging Face Hub.") from None
        if status in (401, 403, 404):
            raise _unknown(repo) from None
        kind = ModelError if hub.is_offline_mode() else StoreError
        raise kind(
            f"{repo} is neither a folder nor in the Hugging Face cache, and the Hub can't be reached: {_reason(error)}."
        ) from None
    assert info.sha
    if revision != info.sha:
        _write_ref(repo, revision, info.sha)
    siblings = info.siblings or ()
    return HubFiles(repo, info.sha), {sibling.rfilename for sibling in siblings}


def _pin_from_cache(
    repo: str, revision: str | None, needed: Sequence[Sequence[str]]
) -> tuple[HubFiles, set[str]] | None:
    """The commit that `revision` last meant, and its cached files. None if a needed file is not among them."""
    ref = _ref(repo, revision)
    commit = ref.read_text().strip() if ref.is_file() else (revision or "main")
    snapshot = _cache(repo) / "snapshots" / commit
    for group in needed:
        if not any((snapshot / file).exists() for file in group):
            return None
    return HubFiles(repo, commit), {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")}


def _write_ref(repo: str, revision: str | None, commit: str) -> None:
    """Note in the cache which commit `revision` means. An offline run needs that, and a download by commit omits it."""
    ref = _ref(repo, revision)
    if ref.is_file() and ref.read_text() == commit:
        return
    with suppress(OSError):  # The cache may be read-only.
        ref.parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(commit)


def _ref(repo: str, revision: str | None) -> Path:
    return _cache(repo) / "refs" / (revision or "main")


def _cache(repo: str) -> Path:
    return Path(hub.constants.HF_HUB_CACHE).expanduser() / "--".join(["models", *repo.split("/")])


def _reason(error: Exception) -> str:
    if isinstance(error, errors.HfHubHTTPError):
        return f"HTTP {error.response.status_code}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def _gated(repo: str) -> ModelError:
    return ModelError(
        f"{repo} is a gated model. Ask for access at {hub.constants.ENDPOINT}/{repo}, "
        "then set HF_TOKEN or run `hf auth login` on every node."
    )


def _unknown(repo: str) -> ModelError:
    return ModelError(
        f"{repo} is neither a folder nor a model on the Hugging Face Hub. "
        "Check the spelling; a private model needs HF_TOKEN on every node."
    )
