"""provenance.json: what a run's stages turned out to be, which is not known yet when run.json is written."""

import json
from dataclasses import asdict, dataclass

from rayresume.core.weights import Checksums
from rayresume.errors import JournalError, MissingObjectError
from rayresume.journal.format import PROVENANCE, digest
from rayresume.storage.store import Store


@dataclass(frozen=True)
class Provenance:
    """The fields of provenance.json."""

    dtype: str  # the dtype of the arithmetic
    devices: list[str]  # the kinds of device that have computed for the run
    exact: bool  # whether the run has been exact under every driver
    # The last two are for weights files that are not pinned to a commit. Their keys come from `core.weights.file_key`.
    stamps: dict[str, str]  # each file's stamp, from when its bytes were last found to be right
    checksums: Checksums  # for each file, a checksum of each range of bytes that a stage has read

    def encode(self) -> bytes:
        fields = asdict(self)
        return json.dumps({**fields, "sha256": digest(fields)}, separators=(",", ":")).encode()


def read_provenance(store: Store) -> Provenance | None:
    """Returns None if no stage has worked for the run yet, or only under a release that wrote no provenance."""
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
