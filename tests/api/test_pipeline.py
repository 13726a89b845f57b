"""The Python interface, on three real actors with a KV cache of a few blocks."""

import json
import os
import signal
import stat
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import ray
import torch

import rayresume
from rayresume import RayResumeError, Request
from tests.chain import stock_model
from tests.gate import Gate, until
from tests.pipelines import stock_tokens

PROMPTS = [[(7 * n + at) % 256 for at in range(1 + 13 * n % 70)] for n in range(12)]
CHAT = [{"role": "user", "content": "héllo"}]


@pytest.fixture(scope="module")
def pipe(llama):
    with rayresume.Pipeline(llama, stages=3, kv_cache_bytes=160_000, max_batch_tokens=32) as pipe:
        yield pipe


def joined(chunks):
    outputs = {}
    for chunk in chunks:
        tokens, text, finish = outputs.get(chunk.index, ([], "", None))
        assert chunk.offset == len(tokens) and finish is None
        outputs[chunk.index] = (tokens + chunk.token_ids, text + chunk.text, chunk.finish_reason)
    return [outputs[index] for index in sorted(outputs)]


def test_more_requests_than_the_cache_holds_get_transformers_tokens(pipe, llama):
    before = pipe.stats()
    results = pipe.generate(PROMPTS, max_new_tokens=60)

    assert [result.token_ids for result in results] == stock_tokens(llama, PROMPTS, max_new_tokens=60)
    assert [(r.id, r.prompt_token_ids, r.finish_reason) for r in results] == [
        (n, p, "length") for n, p in enumerate(PROMPTS)
    ]
    computed = pipe.stats().stages[0].tokens_computed - before.stages[0].tokens_computed
    assert computed > sum(len(prompt) + 59 for prompt in PROMPTS), "nothing was preempted"
    assert pipe.stats().kv_pages_free == pipe.stats().kv_pages and pipe.stats().exact


def test_each_stage_holds_its_own_weights(pipe, llama):
    stages = pipe.stats().stages
    assert [layer for stage in stages for layer in stage.layers] == [0, 1, 2, 3]
    assert len({stage.workers[0].pid for stage in stages} - {os.getpid()}) == 3
    whole = sum(parameter.nbytes for parameter in stock_model(llama).parameters())
    assert whole <= sum(stage.workers[0].weight_bytes for stage in stages) < 1.15 * whole
    assert (pipe.dtype, pipe.max_model_len, pipe.config.model_type) == (torch.float32, 512, "llama")


def test_every_kind_of_prompt_alone_or_in_a_list(pipe):
    ids = pipe.tokenizer.encode("user: héllo\nassistant:")
    kinds = ["user: héllo\nassistant:", CHAT, ids, np.array(ids), Request(CHAT, id="mine")]
    together = pipe.generate(kinds, max_new_tokens=8)

    assert [result.id for result in together] == [0, 1, 2, 3, "mine"]
    for prompt, result in zip(kinds, together, strict=True):
        (alone,) = pipe.generate(prompt, max_new_tokens=8)
        assert (alone.prompt_token_ids, alone.outputs) == (ids, result.outputs) and alone.outputs == together[0].outputs
    assert pipe.generate([]) == []


def test_a_bad_prompt_fails_alone(pipe):
    results = pipe.generate(["", [1, 2], [1] * 512, [1, 256], []], max_new_tokens=3)
    words = ["empty", None, "too long", "vocabulary", "empty"]
    for result, word in zip(results, words, strict=True):
        assert (word in result.error and result.finish_reason == "error") if word else len(result.token_ids) == 3


def test_a_request_that_outgrows_the_cache_stays_open(pipe, tmp_path):
    with pytest.raises(RayResumeError, match=r"Request 0 is still open\. .* 512 tokens") as stopped:
        pipe.generate([Request([1] * 400, max_new_tokens=99), [1, 2]], tmp_path, max_new_tokens=3)
    assert stopped.value.exit_code == 75
    assert [(result.id, len(result.token_ids)) for result in rayresume.open_run(tmp_path).results()] == [(1, 3)]


def test_any_of_several_eos_ids_ends_an_output_and_stays_in_it(pipe, llama):
    (free,) = pipe.generate(PROMPTS[3], max_new_tokens=30)
    eos = [free.token_ids[20], free.token_ids[9]]
    (result,) = pipe.generate(PROMPTS[3], max_new_tokens=30, eos_token_id=eos)

    assert [result.token_ids] == stock_tokens(llama, PROMPTS[3:4], max_new_tokens=30, eos_token_id=eos)
    assert result.finish_reason == "stop" and result.token_ids[-1] in eos
    assert pipe.generate(PROMPTS[3], max_new_tokens=30, eos_token_id=eos, ignore_eos=True) == [free]


def test_a_stop_token_sequence_ends_an_output_and_stays_in_it(pipe):
    (free,) = pipe.generate(PROMPTS[3], max_new_tokens=30)
    phrase = free.token_ids[11:13]
    (result,) = pipe.generate(
        PROMPTS[3], max_new_tokens=30, stop_token_sequences=[phrase, [PROMPTS[3][-1], free.token_ids[0]]]
    )
    end = next(end for end in range(2, 14) if free.token_ids[end - 2 : end] == phrase)
    assert (result.token_ids, result.finish_reason) == (free.token_ids[:end], "stop")


@pytest.mark.parametrize("several", [{"temperature": 1.0}, {"num_beams": 4}])
def test_a_requests_sequences_share_its_prompts_blocks_and_work(pipe, several):
    before = pipe.stats()
    prompt = [5] * (before.kv_pages // 2 * 16)  # two copies would not fit
    (result,) = pipe.generate(prompt, max_new_tokens=5, num_return_sequences=4, **several)
    assert [len(output.token_ids) for output in result.outputs] == [5] * 4
    assert pipe.stats().stages[0].tokens_computed - before.stages[0].tokens_computed <= len(prompt) + 4 * 5


def test_a_seed_decides_a_sample(pipe):
    def sample(prompts, **options):
        return [r.token_ids for r in pipe.generate(prompts, max_new_tokens=12, temperature=1.5, top_p=0.95, **options)]

    first = sample([[5]] * 3, seed=1)
    assert first == sample([[5]] * 3, seed=1) != sample([[5]] * 3, seed=2) and first[0] != first[1]
    assert sample([[5]]) != sample([[5]])
    assert sample(Request([5], id=2), seed=1) == first[2:]
    assert sample([[9], Request([5], seed=3)], seed=1)[1] == sample(Request([5], seed=3))[0]
    assert sample([[5]], top_k=1) == [pipe.generate([5], max_new_tokens=12)[0].token_ids]


def test_a_stream_adds_up_to_the_result_across_split_characters_and_stop_strings(pipe):
    bias = dict.fromkeys(pipe.tokenizer.encode("é€ab"), 30.0)
    options = {"max_new_tokens": 60, "temperature": 5.0, "seed": 0, "logit_bias": bias}
    whole = pipe.generate(PROMPTS[:6], **options)
    results = pipe.generate(PROMPTS[:6], stop=["ab", "éa"], **options)

    assert any("é" in result.text for result in whole) and any(result.finish_reason == "stop" for result in results)
    for free, result in zip(whole, results, strict=True):
        assert free.text == pipe.tokenizer.decode(free.token_ids)
        assert result.text == free.text.split("ab")[0].split("éa")[0]
    for expected, stop in ((whole, None), (results, ["ab", "éa"])):
        streamed = joined(pipe.stream(PROMPTS[:6], stop=stop, **options))
        assert streamed == [(result.token_ids, result.text, result.finish_reason) for result in expected]


def test_calls_from_several_threads_share_batches(pipe, tmp_path):
    expected, gate = pipe.generate(PROMPTS[:3], max_new_tokens=20), Gate(tmp_path, 0)
    scheduler, at_once = pipe._driver.fleet.replicas[0].engine.scheduler, set()
    update = lambda *args, update=scheduler.update: (at_once.add(len(scheduler.running)), update(*args))  # noqa: E731
    with mock.patch.object(scheduler, "update", update), ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(pipe.generate, p, max_new_tokens=20, logits_processor=[gate]) for p in PROMPTS[:3]]
        until(lambda: len(scheduler.running) + len(scheduler.waiting) == 3)
        gate.open()
    assert 3 in at_once
    assert [call.result()[0].outputs for call in calls] == [result.outputs for result in expected]


def test_closing_a_stream_frees_its_blocks_and_its_unnamed_run(pipe, default_store, tmp_path):
    gate = Gate(tmp_path, 30)
    stream = pipe.stream([[1], [2]], max_new_tokens=100, logits_processor=[gate])
    next(stream)
    assert pipe.stats().kv_pages_free < pipe.stats().kv_pages and list(default_store.rglob("run.json"))
    stream.close()
    gate.open()
    assert pipe.stats().kv_pages_free == pipe.stats().kv_pages and not list(default_store.rglob("run.json"))


def test_a_named_run_resumes_in_mid_request_and_then_returns_what_it_stored(pipe, tmp_path):
    run_dir, gate = tmp_path / "run", Gate(tmp_path, 40)
    options = {"max_new_tokens": 50, "temperature": 1.0, "logprobs": 1, "logits_processor": [gate]}
    stream = pipe.stream(PROMPTS[:2], run_dir, **options)
    heard = [next(stream) for _ in range(20)]
    stream.close()
    gate.open()
    status = rayresume.open_run(run_dir).status()
    assert status["state"] == "interrupted" and status["tokens_committed"] >= 20

    results = pipe.generate(PROMPTS[:2], run_dir, **options)
    seed = json.loads((run_dir / "run.json").read_text())["seed"]
    assert results == pipe.generate(PROMPTS[:2], seed=seed, **options)
    assert all(results[c.index].token_ids[c.offset :][: len(c.token_ids)] == c.token_ids for c in heard)

    computed = pipe.stats().stages[0].tokens_computed
    assert pipe.generate(PROMPTS[:2], run_dir, **options) == results == rayresume.open_run(run_dir).results()
    assert joined(pipe.stream(PROMPTS[:2], run_dir, **options)) == [(r.token_ids, r.text, "length") for r in results]
    assert pipe.stats().stages[0].tokens_computed == computed

    files = [run_dir, *run_dir.rglob("*")]
    assert {path.suffix for path in files if path.is_file()} == {".json", ".jsonl"}, "activations are left"
    assert not [path for path in files if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)]
    for prompts, changed, word in ((PROMPTS[:3], {}, "inputs"), (PROMPTS[:2], {"top_k": 3}, "top_k")):
        with pytest.raises(RayResumeError, match=f"Changed: {word}"):
            pipe.generate(prompts, run_dir, **options | changed)


def test_an_unnamed_run_that_was_interrupted_is_adopted(pipe, default_store):
    heard = []
    with pytest.raises(KeyboardInterrupt):
        for chunk in pipe.stream([3], max_new_tokens=150, temperature=1.0):
            if len(heard := heard + chunk.token_ids) == 10:
                signal.raise_signal(signal.SIGINT)
    assert len(list(default_store.rglob("run.json"))) == 1

    (result,) = pipe.generate([3], max_new_tokens=150, temperature=1.0)
    assert result.token_ids[: len(heard)] == heard  # with a seed of its own, it would differ
    assert not [path for path in default_store.rglob("*") if path.is_file()]


def test_an_open_stream_keeps_its_run_from_an_identical_call_and_loses_it_to_a_take_over(pipe, tmp_path):
    stream = pipe.stream([3], max_new_tokens=20, temperature=2.0)
    heard = next(stream).token_ids
    until(lambda: not pipe._driver.active_runs)
    (result,) = pipe.generate([3], max_new_tokens=20, temperature=2.0)
    assert heard + [token for chunk in stream for token in chunk.token_ids] != result.token_ids

    gate = Gate(tmp_path, 10)
    options = {"max_new_tokens": 30, "run_dir": tmp_path / "run", "logits_processor": [gate]}
    next(stream := pipe.stream([3], **options))
    with ThreadPoolExecutor(1) as thread:
        taken = thread.submit(pipe.generate, [3], take_over=True, **options)
        scheduler = pipe._driver.fleet.replicas[0].engine.scheduler
        until(lambda: len(pipe._driver.active_runs) == 2 or len(scheduler.running) != 1)
        gate.open()
    assert taken.result() == pipe.generate([3], max_new_tokens=30)
    with pytest.raises(RayResumeError, match="taken over"):
        list(stream)


def test_code_that_a_stage_cannot_import_leaves_its_own_request_open(pipe, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))
    exec("def unchanged(input_ids, scores): return scores", vars(module))
    with pytest.raises(RayResumeError, match=r"Request 0 is still open.*only_here"):
        pipe.generate([Request([1], logits_processor=[module.unchanged]), [1]], tmp_path, max_new_tokens=3)
    (good,) = rayresume.open_run(tmp_path).results()
    assert len(good.token_ids) == 3 and not pipe.stats().recoveries


def test_another_pipeline_leaves_the_cluster_running_and_nothing_in_it(pipe, llama):
    def held():
        groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
        return len(groups), len(ray.util.list_named_actors(all_namespaces=True))

    assert held() == (3, 3)
    with pytest.raises(RayResumeError, match="Too many stages: 5"):
        rayresume.generate(llama, [1], stages=5)
    with pytest.raises(RayResumeError, match="has no GPUs and can't get any"):
        rayresume.generate(llama, [1], stages=2, gpus_per_stage=1)
    stream = rayresume.Pipeline(llama).stream([1], max_new_tokens=9)  # never closed, only dropped
    assert joined(stream)[0][0] == pipe.generate([1], max_new_tokens=9)[0].token_ids
    until(lambda: held() == (3, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"stages": 2}, "setting of the pipeline"),
        ({"prompts": Request([1], top_p=7)}, "top_p=7"),
        ({"prompts": Request([1], suppress_tokens=[999])}, "suppress_tokens"),
        ({"prompts": [Request([1], id=1), [2]]}, "Two requests have the id 1"),
        ({"prompts": {"role": "user"}}, "prompts must be"),
        ({"run_dir": "/dev/null/run"}, "/dev/null/run"),
        ({"run_dir": "nowhere://run"}, "nowhere"),
        ({"run_dir": "memory://run"}, "Not every stage can see"),
    ],
)
def test_a_bad_call_gets_one_clear_error(pipe, call, message):
    with pytest.raises(RayResumeError, match=message):
        pipe.generate(**{"prompts": [1], "max_new_tokens": 2, **call})


def test_an_unnamed_run_on_a_store_that_is_not_shared_only_warns(pipe, monkeypatch, caplog):
    expected = pipe.generate([1], max_new_tokens=5)
    monkeypatch.setenv("RAYRESUME_STORE", "memory://runs")
    assert pipe.generate([1], max_new_tokens=5) == expected and "Not every stage can see" in caplog.text
