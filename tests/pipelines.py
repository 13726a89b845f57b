"""Helpers for tests on real Ray actors."""

import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor

import ray
import torch

from tests.chain import stock_model
from tests.gate import Gate


def stock_tokens(model, prompts, **options):
    """The new tokens that transformers generates for each prompt on its own."""
    stock, outputs = stock_model(model), []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        whole = stock.generate(ids, attention_mask=torch.ones_like(ids), **{"do_sample": False, **options})[0]
        outputs.append(whole[1 if stock.config.is_encoder_decoder else len(prompt) :].tolist())
    return outputs


def stage_actors():
    return [actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)]


def kill(pipe, stage, how=signal.SIGKILL, rank=0):
    """Send a signal to a stage's worker, or with `how=None` use `ray.kill`. Returns the worker."""
    worker = pipe.stats().stages[stage].workers[rank]
    if how is None:
        ray.kill(ray.get_actor(worker.name, namespace="rayresume"))
    else:
        os.kill(worker.pid, how)
    return worker


def disturbed(pipe, fault, prompts, at, **options):
    """`pipe.generate`, with `fault()` called while the last stage holds a sequence of `at` tokens."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        gate = Gate(folder, at)
        processors = [*options.pop("logits_processor", ()), gate]
        results = thread.submit(pipe.generate, prompts, logits_processor=processors, **options)
        results.add_done_callback(lambda _: gate.reached.touch())
        try:
            gate.wait()
            assert not results.done(), f"the call ended before the gate: {results.result()}"
            fault()
        finally:
            gate.open()
        return results.result()


def killed(pipe, stage, prompts, at, how=signal.SIGKILL, rank=0, **options):
    """`pipe.generate` with a stage killed on the way. Asserts that the kill was felt."""
    before = len(pipe.stats().recoveries)
    results = disturbed(pipe, lambda: kill(pipe, stage, how, rank), prompts, at, **options)
    assert [recovery.stage for recovery in pipe.stats().recoveries[before:]] == [stage]
    return results
