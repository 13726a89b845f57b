"""The messages between the engine and its stages. A step carries only what has changed since the last."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rayresume.core.runner import Copies, Pool, Rows, Sample, SequenceInfo


class RunRef(NamedTuple):
    id: str
    url: str
    writer: str = ""  # one pipeline may hold a run twice, while a call takes it over from another


class Origin(NamedTuple):
    """Where a sequence's activations are filed, and all that determines them but its tokens."""

    run: RunRef
    request: int
    scope: str  # a digest of the model and its arithmetic
    root: bytes  # of its block names


class Extend(NamedTuple):
    """Add blocks to a sequence's table."""

    key: int
    blocks: list[int]


class MapWindow(NamedTuple):
    """Put blocks into a table that keeps only a window. Those that have left the window are never read again."""

    key: int
    pool: Pool
    blocks: dict[int, int]  # by their index in the sequence


class Open(NamedTuple):
    """Introduce a sequence. A stage that knows it already keeps as much of its cache as still matches."""

    key: int
    context: SequenceInfo
    tokens: list[int]
    blocks: list[int]  # none, if the request has a window
    origin: Origin | None  # None: not recorded
    slot: int = 0
    windows: Sequence[MapWindow] = ()


class Reuse(NamedTuple):
    """Other sequences have filled, or in this step will fill, the blocks of a sequence's first `length` positions."""

    key: int
    length: int


class Fork(NamedTuple):
    """Give `child` the first `length` positions of `parent`'s cache, unless it has as many."""

    child: int
    parent: int
    length: int
    copies: Copies


class Free(NamedTuple):
    key: int


Op = Open | Extend | MapWindow | Reuse | Fork | Free

# (key, first position, tokens, samples, scored): a `Span` in transit. A bare tuple pickles five times faster.
Piece = tuple[int, int, list[int], int, int]

# As a piece's tokens: the one that the last stage samples for the sequence's previous piece, and then its drafts. The
# piece's position and samples are the most that they may be, since nobody knows yet how many drafts were right.
PLACEHOLDER = [-1]


class Continuation(NamedTuple):
    """What a placeholder stands for where there are drafts. Elsewhere that is just a token."""

    start: int
    tokens: list[int]


Sampled = dict[int, int | Continuation]  # by key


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
    reads: dict[int, list[Read]]  # by key: the rows of a piece to replay. The rest come from the stage before.
    unrecorded: dict[int, list[range]]  # by key: the output to record, if not all
    concurrency: int  # stages that will be working at once


class Boundary(NamedTuple):
    """A stage's answer to a step, for the next stage."""

    tokens: Sampled  # what the step's placeholders stood for
    layout: list[tuple[int, int, int]]  # (key, start, stop) of each run of rows
    rows: Rows | None


class StepOutput(NamedTuple):
    """The last stage's answer, for the engine and for the first stage."""

    tokens: Sampled
    details: dict[int, Sample]  # by key: the whole sample, where it holds anything else


class Failure(NamedTuple):
    """Travels down the pipeline in place of an answer."""

    stage: int
    kind: Literal["stale", "upstream", "record", "memory", "error", "device"]
    message: str = ""
    run: RunRef | None = None  # for "record": the run, and its damaged objects. With none, the store is down.
    objects: tuple[str, ...] = ()


Answer = Boundary | StepOutput | Failure


class StageStatus(NamedTuple):
    """A stage's answer to a ping."""

    activity: Literal["idle", "waiting", "working"] = "idle"  # "waiting" is for another stage's answer
    progress: int = 0
    tokens_computed: int = 0
    tokens_replayed: int = 0
    records_dropped: int = 0  # positions
    record_error: str | None = None
    notes: tuple[str, ...] = ()  # the runner's, which may grow
