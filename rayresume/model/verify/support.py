"""Which runner an architecture runs on. `python -m tests.sweep` writes the table."""

import csv
from enum import Enum
from functools import cache
from importlib.resources import files
from typing import NamedTuple


class NotPageableError(Exception):
    """The model does something that paged attention doesn't."""


class Method(Enum):
    """How the model's own code continues a cache, from the fastest to the slowest."""

    CHUNKED = "chunked"  # a cache for each sequence, continued by any number of positions
    STEPWISE = "stepwise"  # the same, continued by one at a time
    RECOMPUTE = "recompute"  # no cache


class Support(NamedTuple):
    """What a comparison with the unsplit stock model showed."""

    paged: bool = False
    general: Method | None = None
    exact: bool = False  # paged, the logits were bit-identical however they were computed
    splits: bool = True  # if not, it is right only as one stage
    parallel: bool = False  # transformers' tensor-parallel plan gave the same logits on 2 ranks
    reason: str = ""  # why the faster methods, or all, failed


@cache
def table() -> dict[tuple[str, bool], Support]:
    """By model type, and whether it has an encoder."""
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
