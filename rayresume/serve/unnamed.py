"""What a server with no run directory keeps in the default store, and which later server may have it.

Its run is removed at a clean stop. Its files and batches stay, in a folder `servers/IDENTITY/NUMBER/` called a shelf.
The API key is part of the run's identity, so only a server with the same key finds the run or the shelf.
"""

import hashlib
import itertools
import secrets

from pydantic import SecretStr

from rayresume.core.request import Json
from rayresume.journal.format import digest
from rayresume.journal.ownership import Run
from rayresume.journal.reader import read_run
from rayresume.serve.batches.objects import retry
from rayresume.storage.store import Store

FOLDER = "servers"
SALT = f"{FOLDER}/salt"
CLAIMS = "claims"


def key_identity(root: Store, key: SecretStr | None) -> Json:
    """The key's part of a run's identity. It is stored, so it is salted and slow to compute, like a password's hash."""
    if key is None:
        return {"access": "no key"}
    retry(root.create, SALT, secrets.token_bytes(16))  # If there is one already, it stays.
    salt = retry(root.get, SALT)
    hashed = hashlib.scrypt(key.get_secret_value().encode(), salt=salt, n=1 << 14, r=8, p=5, dklen=16)
    return {"access": hashed.hex()}


def claim_shelf(root: Store, run: Run) -> Store:
    """Claim the shelf that this run had before a crash, or else the first free one. Two servers never share a shelf.

    A claim names a run, and lasts as long as that run exists. The claim with the highest number counts.
    """
    shelves = root.child(f"{FOLDER}/{digest(run.fields['identity'])[:32]}")
    our_run = run.store.url.removeprefix(root.url + "/")
    free: list[tuple[Store, int]] = []  # each shelf with its number of claims
    for number in itertools.count():
        shelf = shelves.child(str(number))
        num_claims = len(retry(shelf.list, CLAIMS))
        if num_claims == 0:  # This shelf has never been used, so there are none after it.
            free.append((shelf, 0))
            break
        if retry(read_run, shelf) is not None:  # Somebody has made it the run directory of another server.
            continue
        owner = retry(shelf.get, f"{CLAIMS}/{num_claims - 1}").decode()
        if owner == our_run:
            return shelf
        if retry(read_run, root.child(owner)) is None:
            free.append((shelf, num_claims))

    shelf, num_claims = free[0]
    if retry(shelf.create, f"{CLAIMS}/{num_claims}", our_run.encode()):
        return shelf
    return claim_shelf(root, run)  # Another server was quicker.
