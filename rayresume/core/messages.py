"""The messages between the driver and its stages."""

from typing import Literal, NamedTuple

from rayresume.core.runner import Rows, Sample, SequenceInfo


class RunRef(NamedTuple):
    id: str
    url: str
    writer: str = ""  # one pipeline may hold a run twice, while a call takes it over from another


class Origin(NamedTuple):
    """Where a sequence's activations are filed, and a digest of all that determines them but its tokens."""

    run: RunRef
    request: int
    salt: str


class Open(NamedTuple):
    """Introduce a sequence. A stage that knows it already keeps as much of its cache as still matches."""

    key: int
    context: SequenceInfo
    tokens: list[int]
    origin: Origin | None  # None: not recorded


class Fork(NamedTuple):
    """Give `child` the start of `parent`'s cache, unless it has as much."""

    child: int
    parent: int
    length: int


class Free(NamedTuple):
    key: int


Op = Open | Fork | Free

# (key, first position, tokens, samples, scored): a `Span` in transit. A bare tuple pickles five times faster.
Piece = tuple[int, int, list[int], int, int]


class Extent(NamedTuple):
    """Where one recorded span lies in the store."""

    name: str
    offset: int
    size: int
    checksum: str
    start: int  # its first position
    length: int


class Read(NamedTuple):
    """Positions `start..stop`, to be taken from an extent."""

    extent: Extent
    start: int
    stop: int


class Step(NamedTuple):
    """One stage's part of a micro-batch. Outside recovery, every stage gets the same."""

    epoch: int
    ops: list[Op]  # applied first, in order
    pieces: list[Piece]
    reads: dict[int, list[Read]]  # by key: a piece's first rows. The rest come from the stage before.
    recorded: dict[int, int]  # by key: the output is on record up to here already
    crowd: int  # stages that will be working at once


class Boundary(NamedTuple):
    layout: list[tuple[int, int, int]]  # (key, start, stop) of each run of rows
    rows: Rows | None


class Failure(NamedTuple):
    """Travels down the pipeline in place of a boundary."""

    stage: int
    kind: Literal["stale", "upstream", "record", "memory", "error", "device"]
    message: str = ""
    run: RunRef | None = None  # for "record": the run, and its damaged objects. None of them: the store is out.
    objects: tuple[str, ...] = ()


Answer = Boundary | list[Sample] | Failure


class StageStatus(NamedTuple):
    """A stage's answer to a ping."""

    busy: bool = False
    progress: int = 0
    tokens_computed: int = 0
    tokens_replayed: int = 0
    trouble: str | None = None  # why it can't record
