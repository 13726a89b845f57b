"""The messages between the engine and its stages.

For each batch, the engine sends a `Step` to every stage. A step carries only what has changed since the step before:
ops, which edit the stage's table of sequences, and pieces, which are the positions to run. Each stage passes a
`Boundary` to the next one, and the last stage answers with a `StepOutput`.

Messages refer to a sequence by its key, a number that identifies its caches.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rayresume.core.runner import Copies, Pool, Rows, Sample, SequenceInfo

# Records


class RunRef(NamedTuple):
    """Tells a stage which run a sequence belongs to, and where that run is stored."""

    id: str
    url: str
    writer: str = ""  # one pipeline may hold a run twice, while one call takes it over from another


class Origin(NamedTuple):
    """Where a sequence's activations are recorded, and all that determines their values apart from its tokens."""

    run: RunRef
    request: int
    scope: str  # a digest of the model and its arithmetic
    root: bytes  # the name from which the sequence's block names are chained


class Extent(NamedTuple):
    """Where one recorded span lies in the store."""

    name: str  # the object that holds it
    offset: int  # in bytes
    size: int  # in bytes
    checksum: str
    start: int  # its first position
    length: int  # in positions


class Read(NamedTuple):
    """Positions `start..stop`, to be read from an extent."""

    extent: Extent
    start: int
    stop: int


class Written(NamedTuple):
    """An object that a stage has put in the store."""

    number: int  # It counts the stage's objects, in the order in which their writes ended.
    run: RunRef
    name: str
    size: int
    header: bytes  # the object's first bytes, which list its spans


# Ops


class Extend(NamedTuple):
    """Append blocks to a sequence's block table."""

    key: int
    blocks: list[int]


class MapWindow(NamedTuple):
    """Put blocks into a table that keeps only a window. Entries that have left the window are never read again."""

    key: int
    pool: Pool
    blocks: dict[int, int]  # from a block's index in the sequence to its id


class Open(NamedTuple):
    """Introduce a sequence. A stage that knows it already keeps as much of its cache as still matches."""

    key: int
    context: SequenceInfo
    tokens: list[int]
    blocks: list[int]  # its block table. It is empty if the request has a window, whose blocks are in `windows`.
    origin: Origin | None  # None if the sequence is not recorded
    slot: int = 0
    windows: Sequence[MapWindow] = ()


class Reuse(NamedTuple):
    """Count a sequence's first `length` positions as cached.

    Other sequences have filled the blocks of those positions, or will fill them in this step.
    """

    key: int
    length: int
    kept_state: int | None = None  # the place of the recurrent state after those positions, if the model has any


class KeepState(NamedTuple):
    """Copy a sequence's recurrent state, which follows its first `length` positions, to a place for kept states."""

    key: int
    length: int
    place: int


class Fork(NamedTuple):
    """Give `child` the first `length` positions of `parent`'s cache, unless the child already has as many."""

    child: int
    parent: int
    length: int
    copies: Copies


class Free(NamedTuple):
    """Forget a sequence."""

    key: int
    # Set if its request has ended: the number of its first positions that others share. Only those need a record.
    num_shared: int | None = None


Op = Open | Extend | MapWindow | Reuse | KeepState | Fork | Free


# Steps

# Some consecutive positions of one sequence: (key, first position, tokens, samples, scored). The stage makes a `Span`
# of it, which explains the last two. It is a bare tuple because that pickles five times faster.
Piece = tuple[int, int, list[int], int, int]

# A piece has this as its tokens if they are not known yet. It stands for the token that the last stage samples for the
# sequence's previous piece, followed by the drafts that come with that token. Nobody knows yet how many of the previous
# drafts were right, so the piece's position and its number of samples are upper bounds.
PLACEHOLDER = [-1]


class Continuation(NamedTuple):
    """What a placeholder stands for in a sequence that has drafts. In other sequences, it stands for a single token."""

    start: int  # the position of the first of the tokens
    tokens: list[int]  # the sampled token, and then its drafts


Sampled = dict[int, int | Continuation]  # by key


class Step(NamedTuple):
    """One stage's part of a batch. Unless a sequence is catching up, every stage gets the same step."""

    epoch: int
    ops: list[Op]  # the stage applies them in order, before it runs the pieces
    pieces: list[Piece]
    reads: dict[int, list[Read]]  # by key: the rows of a piece to replay. Its other rows come from the stage before.
    unrecorded: dict[int, list[range]]  # by key: the positions whose output to record. With no entry, it is all.
    concurrency: int  # the number of stages that will be working at once


# Answers


class Boundary(NamedTuple):
    """A stage's answer to a step, which goes to the next stage."""

    tokens: Sampled  # what the step's placeholders stood for
    layout: list[tuple[int, int, int]]  # the (key, start, stop) of each span in `rows`, in order
    rows: Rows | None


class StepOutput(NamedTuple):
    """The last stage's answer to a step. It goes to the engine, and to the first stage to fill in placeholders."""

    tokens: Sampled
    details: dict[int, Sample]  # by key: the whole sample, if it holds more than a single token


class Failure(NamedTuple):
    """It travels down the pipeline in place of an answer."""

    stage: int
    kind: Literal["stale", "upstream", "record", "memory", "error", "device"]
    message: str = ""

    # These are for the kind "record": the run, and its damaged objects. If no object is named, the store is down.
    run: RunRef | None = None
    objects: tuple[str, ...] = ()


Answer = Boundary | StepOutput | Failure


class StageStatus(NamedTuple):
    """A stage's answer to a ping."""

    activity: Literal["idle", "waiting", "working"] = "idle"  # a "waiting" stage waits for another stage's answer
    progress: int = 0  # it grows for as long as the stage gets work done
    tokens_computed: int = 0
    tokens_replayed: int = 0
    records_dropped: int = 0  # in positions
    record_error: str | None = None
    notes: tuple[str, ...] = ()  # the runner's warnings. A later ping may bring more.
    written: Sequence[Written] = ()  # the objects that the driver had not heard of
