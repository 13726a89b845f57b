"""The errors that all of rayresume shares. Only `RayResumeError` is public. Its subclasses choose an exit code."""

from enum import Enum


class ErrorCode(Enum):
    """Why a request failed, for code that must tell one cause from another. Such code never reads the message.

    A code travels beside the message while the process runs. The journal stores only the message.
    """

    PROMPT_TOO_LONG = "prompt_too_long"
    NO_TOKEN = "no_token"  # The request's own options or grammar rule out every token.


class RayResumeError(Exception):
    """The base of all rayresume errors."""

    exit_code = 1
    error_code: ErrorCode | None = None


class UsageError(RayResumeError, ValueError):
    """An argument, option or input that can't be used as given."""

    exit_code = 2


class PromptTooLongError(UsageError):
    """A prompt that leaves no room for a new token."""

    error_code = ErrorCode.PROMPT_TOO_LONG


class ModelError(UsageError):
    """A model that is unknown, gated, damaged or not supported."""


class JournalError(RayResumeError):
    """A run directory that is damaged, or was written by a later release."""


class OwnershipError(RayResumeError):
    """Another driver owns the run."""


class StageError(RayResumeError):
    """A stage that keeps failing."""


class ResumableError(RayResumeError):
    """The run stopped. Repeating the same call continues it."""

    exit_code = 75


class StoreError(ResumableError):
    """The store did not answer, or refused. This error says nothing about whether an object exists."""


class StoreRefusedError(StoreError):
    """A refusal that retrying won't change: no permission, no such bucket, a read-only disk."""

    exit_code = 2


class CredentialsError(StoreError):
    """The credentials have expired or can't be found. They may be renewed, so the operation is retried."""


class MissingObjectError(RayResumeError):
    """The store answered that an object does not exist."""
