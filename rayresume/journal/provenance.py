"""provenance.json: what a run's stages turned out to be, which is not known yet when run.json is written."""

import json
from dataclasses import asdict, dataclass

from rayresume.core.weights import Checksums
from rayresume.errors import JournalError, MissingObjectError
from rayresume.journal.format import PROVENANCE, digest
from rayresume.storage.store import Store


@dataclass(frozen=True)
class Provenance:
    dtype: str  # of the arithmetic
    devices: list[str]  # the kinds that have computed for the run
    exact: bool  # whether that has held under every driver
    # By `core.weights.file_key`, for the weights that are not pinned to a commit:
    stamps: dict[str, str]  # each file's, when its bytes were last found to be right
    checksums: Checksums  # of each range of it that a stage has read

    def encode(self) -> bytes:
        fields = asdict(self)
        return json.dumps({**fields, "sha256": digest(fields)}, separators=(",", ":")).encode()


def read_provenance(store: Store) -> Provenance | None:
    """None if no stage has worked for the run yet, or only under a release that kept none."""
    try:
        fields = json.loads(store.get(PROVENANCE))
        if fields.pop("sha256") == digest(fields):
            return Provenance(**fields)
    except MissingObjectError:
        return None
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise JournalError(
        f"{store.url}/{PROVENANCE} is damaged. Restore it, or delete it if the weights and the dtype are as they were."
    )
