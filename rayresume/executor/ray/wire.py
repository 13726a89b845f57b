"""Steps and answers in transit. Ray passes bytes through untouched, which is much quicker than its own pickling."""

import pickle
from typing import Any

from rayresume.core.messages import Answer, Boundary, Open, Step

LARGE = 1 << 18  # Rows of so many bytes are left to Ray, which sends large arrays with fewer copies.


def pack(message: Step | Answer | list[Open]) -> Any:
    if isinstance(message, Boundary) and message.rows is not None and message.rows.nbytes >= LARGE:
        return message
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def unpack(packed: Any) -> Any:
    return pickle.loads(packed) if isinstance(packed, bytes) else packed
