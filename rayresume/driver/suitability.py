"""Whether a stored run was computed with the weights and the dtype that this driver has."""

from rayresume.core.weights import Checksums, file_of
from rayresume.driver.driver import Driver
from rayresume.journal.provenance import Provenance


def mismatch(driver: Driver, recorded: Provenance, is_done: bool) -> str | None:
    """What differs from the stored run and how to mend it, or None if nothing does.

    It waits for the stages only where it must, and it starts none for a finished run.
    """
    if not is_done and driver.dtype != recorded.dtype:
        dtype = driver.wait_until_up().runners[0].dtype  # Only the stages know what "auto" comes to.
        if dtype != recorded.dtype:
            return f"dtype (it was {recorded.dtype}, and these stages have {dtype}). Pass dtype={recorded.dtype!r}"
    return _changed_weights(driver, recorded, is_done)


def _changed_weights(driver: Driver, recorded: Provenance, is_done: bool) -> str | None:
    """Only a file whose stamp has changed is checked. The driver reads the ranges of it that no stage has read."""
    stamps = driver.weight_stamps
    touched = [key for key in recorded.checksums if stamps.get(key) != recorded.stamps.get(key)]
    from_stages: Checksums = {}
    if touched and (driver.fleet or not is_done):
        from_stages = driver.wait_until_up().checksums
    for source in driver.sources:
        for key in source.weight_stamps.keys() & touched:
            file = file_of(key)
            known = from_stages.get(key, {})
            for place, expected in recorded.checksums[key].items():
                actual = known.get(place) or source.checksum(file, place)
                if actual != expected:
                    return f"the weights in {file} of {source.name}. Restore them"
    return None
