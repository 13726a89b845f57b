"""Applies each request's own adapter in a forward pass: LoRA, or a table of prompt-tuning rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rayresume.core.runner import WorkerConfig
from rayresume.errors import ModelError
from rayresume.kernels.backend import GroupedKernels, KernelBackend
from rayresume.model.fusion.optimize import ModelOptimizer
from rayresume.model.loader.lora import LoraWeights, loaded_path, read_lora, read_table
from rayresume.worker.forward_batch import AdapterNumbers, AdapterRows, ForwardBatch, current_batch_or_none


class _Lora(nn.Module):
    """What one adapter adds to one module's output. As in peft, it is computed in float32."""

    def __init__(self, weights: LoraWeights) -> None:
        super().__init__()
        if weights.is_embedding:
            self.down: nn.Module = nn.Embedding.from_pretrained(weights.down.T.contiguous())
        else:
            self.down = _linear(weights.down)
        self.up = _linear(weights.up)
        self.scale = weights.scale

    def forward(self, rows: Tensor) -> Tensor:
        inputs = rows.float() if rows.is_floating_point() else rows[:, 0]  # an embedding's input is token ids
        return self.up(self.down(inputs)) * self.scale


class _LoraStack:
    """One module's LoRA weights for all adapters, so that a graph can apply any mix of them.

    Ranks are padded with zeros, which add nothing. So a row gets the same bits as from its own `_Lora`, whose weights
    become views of these.
    """

    def __init__(self, loras: Mapping[int, _Lora], count: int, kernels: GroupedKernels) -> None:
        self._kernels = kernels
        widest: Any = max(loras.values(), key=lambda lora: lora.up.in_features)
        self._is_embedding = isinstance(widest.down, nn.Embedding)
        self._downs = widest.down.weight.new_zeros(count, *widest.down.weight.shape)
        self._ups = widest.up.weight.new_zeros(count, *widest.up.weight.shape)
        self._scales = self._ups.new_zeros(count + 1, 1)  # The last is for the rows with no adapter.
        for number, lora in loras.items():
            self._scales[number] = lora.scale
            _move(lora.down, self._downs[number])
            _move(lora.up, self._ups[number])

    def add(self, before: Tensor, after: Tensor, rows: AdapterNumbers) -> Tensor:
        """The module's outputs `after`, with what each row's adapter makes of its inputs `before`."""
        if self._is_embedding:
            inner = self._downs[rows.numbers.clamp(max=len(self._downs) - 1), before[:, 0]]
        else:
            inner = self._kernels.linear(before.float(), self._downs, None, rows.groups)
        scales = self._scales[rows.numbers]
        added = self._kernels.linear(inner, self._ups, None, rows.groups) * scales
        return torch.where(scales != 0, (after + added).to(after.dtype), after)


def _move(module: Any, matrix: Tensor) -> None:
    """Keep a module's weight in the first rows and columns of `matrix`."""
    rows, columns = module.weight.shape
    module.weight.data = matrix[:rows, :columns].copy_(module.weight)


class Adapters:
    """The part of every adapter that belongs to one stage. Make it before the model is optimized.

    Each adapted module gets one hook, which reads from the current batch which rows have which adapter.
    """

    def __init__(self, model: nn.Module, worker_config: WorkerConfig, kernels: KernelBackend) -> None:
        self._device = kernels.device
        self._loras: dict[str, dict[str, _Lora]] = defaultdict(dict)  # by the module's path, then by adapter
        self._tables: dict[str, Tensor] = {}  # by adapter
        self._embedding_path = loaded_path(model, "get_input_embeddings")
        self._head_path = loaded_path(model, "get_output_embeddings")
        for name, info in worker_config.adapters.items():
            if info.virtual_tokens:
                if self._embedding_path:
                    embedding = model.get_submodule(self._embedding_path)
                    self._tables[name] = read_table(info.source, embedding).to(self._device)
            elif worker_config.world_size > 1:
                raise ModelError(f"The LoRA adapter {info.source.name} can't be combined with tensor parallelism.")
            else:
                for weights in read_lora(info.source, model):
                    self._loras[weights.path][name] = _Lora(weights).to(self._device)

        loras = nn.ModuleList(lora for by_adapter in self._loras.values() for lora in by_adapter.values()).eval()
        ModelOptimizer(loras, kernels).attach_kernels()
        tensors = (*loras.parameters(), *loras.buffers(), *self._tables.values())
        self.weight_bytes = sum(tensor.nbytes for tensor in tensors)

        # For graphs, each adapter has a number, and so has the lack of one.
        self.numbers = {name: number for number, name in enumerate([*worker_config.adapters, None])}
        self._grouped = kernels.grouped(torch.float32)
        self._stacks: dict[str, _LoraStack] = {}  # by the module's path
        if self._grouped:
            for path, by_name in self._loras.items():
                by_number = {self.numbers[name]: lora for name, lora in by_name.items()}
                self._stacks[path] = _LoraStack(by_number, self.numbers[None], self._grouped)

        for path in self._loras:
            model.get_submodule(path).register_forward_hook(partial(self._add_loras, path))
        if self._tables:
            model.get_submodule(self._embedding_path).register_forward_hook(self._put_tables)

    @property
    def names(self) -> set[str]:
        """The paths of the modules that have hooks, and so must still be called after fusion."""
        return {*self._loras, self._embedding_path} if self._tables else set(self._loras)

    def assign_rows(self, batch: ForwardBatch) -> None:
        """Note in the batch which of its rows have which adapter."""
        adapters = [span.context.options.adapter for span in batch.spans]
        if any(adapter is not None for adapter in adapters):
            batch.adapter_rows = self._rows(adapters, [span.stop - span.start for span in batch.spans])
            batch.adapter_logit_rows = self._rows(adapters, [max(span.samples, span.scored) for span in batch.spans])

    def assign_numbers(self, batch: ForwardBatch, numbers: Tensor) -> None:
        """The same for a graph's batch, from the number of each row's adapter."""
        if self._grouped is None:
            raise ModelError("The kernels that adapters need in a graph are off")
        count = self.numbers[None]
        batch.adapter_numbers = AdapterNumbers(numbers, self._grouped.group(numbers, count))
        if self._head_path in self._stacks:
            numbers = numbers if batch.logit_rows is None else numbers[batch.logit_rows]
            batch.adapter_logit_numbers = AdapterNumbers(numbers, self._grouped.group(numbers, count))

    def _rows(self, adapters: Sequence[str | None], counts: Sequence[int]) -> AdapterRows:
        """Takes each span's adapter and its number of rows."""
        if len(set(adapters)) == 1:
            return {adapters[0]: slice(None)}
        rows = defaultdict[str | None, list[int]](list)
        start = 0
        for adapter, count in zip(adapters, counts, strict=True):
            rows[adapter] += range(start, start + count)
            start += count
        return {adapter: torch.tensor(numbers, device=self._device) for adapter, numbers in rows.items() if numbers}

    def _add_loras(self, path: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        batch = current_batch_or_none()
        loras = self._loras[path]
        if batch is None or (batch.adapter_numbers is None and loras.keys().isdisjoint(batch.adapter_rows)):
            return output
        after = output.reshape(-1, output.shape[-1])
        if not len(after):
            return output
        before = inputs[0].reshape(len(after), -1)
        is_head = path == self._head_path
        numbered = batch.adapter_logit_numbers if is_head else batch.adapter_numbers
        if numbered:
            _require_rows(path, len(after), len(numbered.numbers))
            return self._stacks[path].add(before, after, numbered).view(output.shape)

        by_adapter = batch.adapter_logit_rows if is_head else batch.adapter_rows
        expected = sum(len(rows) if isinstance(rows, Tensor) else len(after) for rows in by_adapter.values())
        _require_rows(path, len(after), expected)
        for adapter, rows in by_adapter.items():
            if adapter is not None and adapter in loras:
                after[rows] = (after[rows] + loras[adapter](before[rows])).to(after.dtype)
        return after.view(output.shape)

    def _put_tables(self, embedding: nn.Module, inputs: Any, output: Tensor) -> None:
        """Overwrite the embeddings of a sequence's first positions with its adapter's table."""
        batch = current_batch_or_none()
        if batch is None:
            return
        rows = output.view(-1, output.shape[-1])
        if batch.adapter_numbers and batch.metadata:
            positions = batch.metadata.full.positions
            for name, table in self._tables.items():
                is_virtual = (batch.adapter_numbers.numbers == self.numbers[name]) & (positions < len(table))
                rows.copy_(torch.where(is_virtual[:, None], table[positions.clamp(max=len(table) - 1)], rows))
        if self._tables.keys().isdisjoint(batch.adapter_rows):
            return
        start = 0
        for span in batch.spans:
            adapter = span.context.options.adapter
            if adapter is not None and adapter in self._tables and span.start < len(self._tables[adapter]):
                part = self._tables[adapter][span.start : span.stop]
                rows[start : start + len(part)] = part
            start += span.stop - span.start


def _require_rows(path: str, rows: int, positions: int) -> None:
    if rows != positions:
        raise ModelError(f"Adapters can't be mixed in {path}, which got {rows} rows for {positions} positions.")


def _linear(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear
