"""Model runners chained in one process, with a block manager and no engine."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from rayresume.core.block_manager import NO_LIMIT, BlockManager
from rayresume.core.options import Options
from rayresume.core.runner import SequenceInfo, Span


def span_of(key: int, tokens: Sequence[int], start: int, stop: int, prompt_length: int = 1, prefix: int = 0) -> Span:
    """A span that wants the logits of all its positions, but for an encoder's."""
    context = SequenceInfo(Options(), prompt_length, prefix)
    return Span(key, context, list(tokens), start, stop, scored=stop - max(start, prefix))


class Chain(list[Any]):
    def __init__(self, runners: Iterable[Any]) -> None:
        super().__init__(runners)
        self.blocks = BlockManager(
            min(runner.info.num_blocks for runner in self), min(runner.info.num_slots or NO_LIMIT for runner in self)
        )

    def allocate(self, spans: Sequence[Span]) -> Sequence[Span]:
        """Give the spans their block tables and slots."""
        for span in spans:
            self.blocks.allocate(span.key, span.stop)
            span.blocks, span.slot = self.blocks.tables[span.key], self.blocks.slots[span.key]
        return spans

    def run(self, spans: Sequence[Span], method: str = "run") -> Any:
        self.allocate(spans)
        rows = None
        for runner in self:
            rows = getattr(runner, method)(spans, rows)
        return rows

    def logits(self, spans: Sequence[Span]) -> Tensor:
        return self.run(spans, "forward")

    def fork(self, child: int, parent: int, length: int) -> None:
        self.blocks.fork(child, parent, length)
        self.blocks.allocate(child, length)
        for runner in self:
            runner.fork(child, parent, *self.blocks.plan_copies(child, parent, length))

    def free(self, key: int) -> None:
        self.blocks.free(key)
        for runner in self:
            runner.free(key)
