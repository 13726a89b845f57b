"""Which model runner each architecture runs on. `python -m tests.sweep` writes the table, `architectures.tsv`."""

import csv
from enum import Enum
from functools import cache
from importlib.resources import files
from typing import NamedTuple


class NotPageableError(Exception):
    """The model does something that paged attention doesn't."""


# What a model's own code raises when it computes with one of our stand-ins, such as a mask that is no tensor
PAGING_FAILURES = (NotPageableError, TypeError, AttributeError, LookupError, ValueError)


class Method(Enum):
    """How the model's own code continues a cache, from the fastest to the slowest."""

    CHUNKED = "chunked"  # Each sequence has a cache, which takes any number of new positions in a call.
    STEPWISE = "stepwise"  # Each sequence has a cache, which takes one new position in a call.
    RECOMPUTE = "recompute"  # There is no cache, so each call runs the whole sequence.


class Support(NamedTuple):
    """What a comparison with the unsplit stock model showed."""

    paged: bool = False  # It runs with paged attention.
    general: Method | None = None  # the fastest method that works with the model's own cache, if any does
    exact: bool = False  # With paged attention, the logits were bit-identical however they were computed.
    splits: bool = True  # If this is false, it is right only as one stage.
    parallel: bool = False  # transformers' tensor-parallel plan gave the same logits on 2 ranks.
    reason: str = ""  # why the faster methods failed, or why all did


@cache
def table() -> dict[tuple[str, bool], Support]:
    """Each known architecture's support. The key is its model type, and whether it has an encoder."""
    text = files(__package__).joinpath("architectures.tsv").read_text()
    return {
        (row["model_type"], row["encoder_decoder"] == "yes"): Support(
            paged=row["paged"] == "yes",
            general=None if row["general"] == "no" else Method(row["general"]),
            exact=row["exact"] == "yes",
            splits=row["splits"] == "yes",
            parallel=row["parallel"] == "yes",
            reason=row["reason"],
        )
        for row in csv.DictReader(text.splitlines(), delimiter="\t")
    }
