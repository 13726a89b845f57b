"""Every error that rayresume raises. Only `RayResumeError` is public; the rest choose an exit code."""


class RayResumeError(Exception):
    """The base of all rayresume errors."""

    exit_code = 1


class UsageError(RayResumeError, ValueError):
    """An argument, option or input that can't be used as given."""

    exit_code = 2


class ModelError(UsageError):
    """A model that is unknown, gated, damaged or not supported."""


class JournalError(RayResumeError):
    """A run directory that is damaged, or was written by a later release."""


class OwnershipError(RayResumeError):
    """Another driver owns the run."""


class StageError(RayResumeError):
    """A stage that keeps failing."""


class ResumableError(RayResumeError):
    """The run stopped, and the same call continues it."""

    exit_code = 75


class StoreError(ResumableError):
    """The store did not answer, or refused. Says nothing about whether an object exists."""


class StoreRefusedError(StoreError):
    """A refusal that retrying won't change: no permission, no such bucket, a read-only disk."""

    exit_code = 2


class CredentialsError(StoreError):
    """Credentials that have expired or can't be found. They may be renewed, so this is retried."""


class MissingObjectError(RayResumeError):
    """The store answered that an object does not exist."""
