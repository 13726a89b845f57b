"""Steps with prefill chunks, adapters, penalties and grammars: each is a graph, and the host stays ahead of it."""

from dataclasses import replace

import pytest
import torch

from rayresume.core.messages import PLACEHOLDER, Open, Step
from rayresume.core.options import Options
from rayresume.core.prompt import PromptLayout, Segment
from rayresume.core.runner import SequenceInfo, Span
from rayresume.errors import ErrorCode
from rayresume.kernels.cuda import attention
from rayresume.model.loader.adapters import describe_adapter
from rayresume.worker.runner import step_buffers
from rayresume.worker.stage import Stage
from tests.chain import load_stages
from tests.decoding import save_adapter
from tests.gpu.recording import recorded
from tests.gpu.stages import TOKENS, logits_of
from tests.tiny import talking_model, tiny_model

pytestmark = pytest.mark.usefixtures("with_no_card")

LONG = [(5 * at + 1) % 250 for at in range(60)]


def piece(key, start, stop, samples=1, segments=(), **options):
    context = SequenceInfo(Options(seed=key, output_logits=True, **options), PromptLayout(1, segments))
    return Span(key, context, [(token + key) % 250 for token in LONG], start, stop, samples)


def replayed_and_eager(stages, steps):
    """Each step's logits from the graphs, and then from the same steps with no graph and no padding."""

    def run():
        return [logits_of([sample for sample in stages.run(spans) if sample.tokens]) for spans in steps]

    replayed = run()
    shapes = [stage._graphs.shapes for stage in stages]
    for stage in stages:
        assert not stage.info.notes
        stage._graphs = None
    assert all(map(torch.equal, replayed, run()))
    return replayed, shapes


@pytest.mark.parametrize(
    "model_type", ["llama", *(pytest.param(n, marks=pytest.mark.slow) for n in ("gemma2", "gpt_oss"))]
)
def test_one_graph_replays_mixed_steps_of_other_contents_as_the_eager_steps_run(load, model_type):
    prefix = (Segment(0, 35, bidirectional=True),)
    window = {"max_attention_window_size": 9, "sink_token_length": 2}
    steps = [
        [piece(0, 0, 33), piece(1, 0, 1), piece(2, 0, 5, samples=0, **window)],
        [piece(1, 1, 2), piece(2, 5, 40, **window), piece(0, 33, 34), piece(4, 0, 1, samples=0)],
        [piece(3, 0, 37, segments=prefix), piece(2, 40, 43, samples=3, **window), piece(0, 34, 42)],
    ]
    _, shapes = replayed_and_eager(load(model_type, [1]), steps)
    assert [[(shape.rows, shape.chunk_tiles > 0) for shape in each] for each in shapes] == [[(48, True)]] * 2


def test_one_graph_replays_steps_with_other_bundles_or_none(load, monkeypatch):
    monkeypatch.setattr(attention, "MOST_PARTIAL_BYTES", 0)  # So few rows would be split, and share nothing.
    monkeypatch.setattr(attention, "PARTITION", 128)
    monkeypatch.setattr(step_buffers, "GPU_PARTITION", 128)
    (stage,) = stages = load("llama", num_hidden_layers=1)
    tokens = LONG * 3
    stages.run([replace(piece(0, 0, 130), tokens=tokens)])
    for key in (1, 2):
        stages.fork(key, 0, 130)

    def step(*keys):
        forked = {key: replace(piece(key, 130, 131), tokens=[*tokens[:130], key]) for key in range(3)}
        return [forked.get(key) or piece(key, 1, 2) for key in keys]

    stages.run([piece(key, 0, 1) for key in (3, 4)])
    stages.run(step(3, 0, 2))
    (graph,) = [graph for shape, graph in stage._graphs._graphs.items() if not shape.chunk_tiles]
    assert graph.buffer.sections.shared.tolist() == [0, 128, 128, 0]
    replayed_and_eager(stages, [step(0, 1, 2), step(3, 4, 1), step(2, 4, 0)])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_one_graph_replays_any_mix_of_adapters(tmp_path, device, dtype):
    peft = pytest.importorskip("peft")
    model = tiny_model(tmp_path / "model", "llama", num_hidden_layers=1)
    configs = {
        "narrow": peft.LoraConfig(r=3, lora_alpha=6, target_modules=["q_proj", "down_proj"]),
        "wide": peft.LoraConfig(r=40, target_modules=["down_proj", "lm_head", "embed_tokens"]),
        "table": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }
    for name, config in configs.items():
        save_adapter(model, tmp_path / name, config)
    adapters = {name: describe_adapter(tmp_path / name) for name in configs}
    name = str(dtype).removeprefix("torch.")
    stages = load_stages(model, device=str(device), dtype=name, adapters=adapters, max_sequences=4, max_model_len=64)

    def step(*names):
        return [replace(piece(0, 0, 4, adapter=name), key=key) for key, name in enumerate(names)]

    steps = [step(None, "narrow", "wide", "table"), step("table", "wide", None)]
    (first, second), ((shape,),) = replayed_and_eager(stages, steps)
    assert shape.has_adapters and torch.equal(second, first[[3, 2, 0]]) and len(first.unique(dim=0)) == 4


def ahead(runner, contexts):
    """Steps in which each sequence in turn begins with a prefill, while those before it decode."""
    steps = []
    for number in range(len(contexts) + 2):
        ops = []
        pieces = [(key, 2 + number - key, PLACEHOLDER, 1, 0) for key in range(min(number, len(contexts)))]
        if number < len(contexts):
            ops = [Open(number, contexts[number], TOKENS[number][:3], [number], None)]
            pieces.append((number, 0, TOKENS[number][:3], 1, 0))
        steps.append(Step(0, ops, pieces, {}, {}, 1))
    return Stage(0, runner, None, None, "writer"), steps


def context_with(grammar=None, **options):
    return SequenceInfo(Options(seed=0, max_new_tokens=9, **options), PromptLayout(3), grammar=grammar)


@pytest.fixture
def runner(tmp_path, device, dtype):
    model = talking_model(tmp_path, num_hidden_layers=1, eos_token_id=None)
    name = str(dtype).removeprefix("torch.")
    return load_stages(model, device=str(device), dtype=name, max_sequences=4, max_model_len=64)[0]


CONTEXTS = {
    "plain": [context_with(temperature=1.0), context_with()],
    "rules": [
        context_with(repetition_penalty=5.0, presence_penalty=9.0, suppress_tokens=(1, 2), temperature=1.0),
        context_with("start: /[a-c][0-9]+/"),
    ],
}


@pytest.mark.parametrize("kind", CONTEXTS)
def test_a_step_is_on_the_device_before_the_host_waits_for_the_one_before(runner, kind):
    stage, steps = ahead(runner, CONTEXTS[kind])
    graphs = runner._graphs
    runner._graphs = None
    expected = [stage.step(step, list) for step in steps]
    expected_tokens = [seq.tokens for seq in stage.sequences.values()]

    runner._graphs = graphs
    run = graphs.run
    waiting = []

    def noting(spans, hidden):
        waiting.append(spans[0].tokens[spans[0].start] == -1)
        return run(spans, hidden)

    graphs.run = noting
    stage, steps = ahead(runner, CONTEXTS[kind])
    started = [stage.start(step, list) for step in steps[:-1]]
    with recorded() as recording:
        started.append(stage.start(steps[-1], list))
    assert recording.waits.count("tolist") == 1  # for the tokens of the step before
    assert started[-1].answer is None
    assert [stage.finish(each) for each in started] == expected
    assert [seq.tokens for seq in stage.sequences.values()] == expected_tokens
    assert waiting == [False, True, True, True] and not runner.info.notes


def test_a_row_whose_rules_leave_no_token_fails_alone(runner):
    spans = [
        Span(key, context_with(suppress_tokens=tuple(range(count))), TOKENS[0], 0, 3, samples=1)
        for key, count in enumerate((255, 256))
    ]
    for span in spans:
        span.blocks = [span.key]
    last_one, none = runner.run(spans, None)
    assert (last_one.tokens, none.error_code) == ([255], ErrorCode.NO_TOKEN)
