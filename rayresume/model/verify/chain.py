"""Model runners chained in one process, with a block manager and no engine."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from rayresume.core.blocks import blocks_for
from rayresume.core.kv_cache.block_manager import BlockManager
from rayresume.core.kv_cache.block_pool import BlockPool
from rayresume.core.kv_cache.capacity import Capacity
from rayresume.core.kv_cache.window_manager import WindowManager
from rayresume.core.options import Options, Window
from rayresume.core.prompt import PromptLayout, encoder_input
from rayresume.core.runner import Pool, SequenceInfo, Span


def span_of(
    key: int, tokens: Sequence[int], start: int, stop: int, prompt_length: int = 1, encoder_length: int = 0
) -> Span:
    """A span that wants the logits of all its positions, but for those of an encoder's input."""
    context = SequenceInfo(Options(), PromptLayout(prompt_length, encoder_input(encoder_length)))
    return Span(key, context, list(tokens), start, stop, scored=stop - max(start, encoder_length))


class Chain(list[Any]):
    """The runners of all stages, in order."""

    def __init__(self, runners: Iterable[Any]) -> None:
        super().__init__(runners)
        capacity = Capacity.of([runner.info for runner in self])
        self.blocks = BlockManager(capacity.num_blocks, capacity.num_slots)
        self._window = Window(capacity.window)
        self.windows = WindowManager(Pool.WINDOWED, BlockPool(capacity.num_window_blocks)) if capacity.window else None

    def allocate(self, spans: Sequence[Span]) -> Sequence[Span]:
        """Give the spans their block tables and slots. No block is freed, so any position can be run again."""
        for span in spans:
            self.blocks.allocate(span.key, span.stop)
            span.blocks = self.blocks.tables[span.key]
            span.slot = self.blocks.slots[span.key]
            if self.windows:
                self.windows.open(span.key, self._window)
                self.windows.allocate(span.key, span.start, span.stop)
                table = self.windows.table(span.key)
                span.window_blocks = [table.get(index, 0) for index in range(blocks_for(span.stop))]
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
        length, copies = self.blocks.plan_copies(child, parent, length)
        if self.windows:
            self.windows.open(child, self._window)
            copies.blocks[Pool.WINDOWED].extend(
                self.windows.fork(child, parent, length, self.blocks.num_shared(length))
            )
        for runner in self:
            runner.fork(child, parent, length, copies)

    def free(self, key: int) -> None:
        self.blocks.free(key)
        if self.windows:
            self.windows.free(key)
        for runner in self:
            runner.free(key)
