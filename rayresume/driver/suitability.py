"""Whether a stored run was computed with the weights and the dtype that this driver has."""

from rayresume.core.weights import Checksums, file_of
from rayresume.driver.driver import Driver
from rayresume.journal.provenance import Provenance


def mismatch(driver: Driver, recorded: Provenance, is_done: bool) -> str | None:
    """What differs, and its cure. It waits for the stages only where it must, and starts none for a finished run."""
    if not is_done and driver.dtype != recorded.dtype:
        dtype = driver.wait_until_up().runners[0].dtype
        if dtype != recorded.dtype:
            return f"dtype (it was {recorded.dtype}, and these stages have {dtype}). Pass dtype={recorded.dtype!r}"

    stamps = driver.weight_stamps
    touched = [key for key in recorded.checksums if stamps.get(key) != recorded.stamps.get(key)]
    loaded: Checksums = {}
    if touched and (driver.fleet or not is_done):
        loaded = driver.wait_until_up().checksums
    for source in driver.sources:
        for key in source.weight_stamps.keys() & touched:
            known = loaded.get(key, {})
            for place, checksum in recorded.checksums[key].items():
                if checksum != (known.get(place) or source.checksum(file_of(key), place)):
                    return f"the weights in {file_of(key)} of {source.name}. Restore them"
    return None
