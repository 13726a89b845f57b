"""What a user's code, or a mistaken argument, does to a call."""

import pickle
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pyarrow as pa
import pytest
import torch
from ray import cloudpickle

import rayresume
from rayresume import Request
from rayresume.core.detokenizer import Detokenizer
from rayresume.errors import ResumableError, UsageError
from tests.in_process import pipeline


@pytest.fixture(scope="module")
def pipe(llama):
    with pipeline(llama) as pipe:
        yield pipe


class Processor:
    """It fails in some way while a file exists, as it would on some nodes only."""

    def __init__(self, flag, how):
        self.flag = flag
        self.how = how

    def __setstate__(self, state):
        if state["how"] == "unpickling" and state["flag"].exists():
            raise AttributeError("this node has an older version of the class")
        vars(self).update(state)

    def __call__(self, input_ids, scores):
        if self.flag.exists():
            raise self.how("on this node")
        return scores


@pytest.mark.parametrize("how", ["unpickling", MemoryError, torch.OutOfMemoryError, ModuleNotFoundError])
def test_a_processor_that_this_node_cannot_run_leaves_its_request_open(pipe, tmp_path, how):
    flag = tmp_path / "broken"
    flag.touch()
    prompts = [Request("a", logits_processor=[Processor(flag, how)]), Request("a")]
    with pytest.raises(ResumableError, match=r"Request 0 is still open\. Its logits_processor raised"):
        pipe.generate(prompts, tmp_path / "run", max_new_tokens=3)
    assert rayresume.open_run(tmp_path / "run").status()["requests"] == {"total": 2, "done": 1, "failed": 0}
    flag.unlink()
    first, second = pipe.generate(prompts, tmp_path / "run", max_new_tokens=3)
    assert first.outputs == second.outputs


@pytest.mark.parametrize("table", [pa.table, pa.record_batch, lambda columns: SimpleNamespace(columns=list(columns))])
def test_a_whole_table_is_no_list_of_prompts(pipe, table):
    with pytest.raises(UsageError, match="Pass the column"):
        pipe.generate(table({"text": ["a", "b"]}))


def test_a_stop_string_costs_a_beam_the_same_at_every_step(pipe):
    def pushes(length):
        with mock.patch.object(Detokenizer, "push", autospec=True, side_effect=Detokenizer.push) as push:
            (result,) = pipe.generate("a", num_beams=2, stop="never written", max_new_tokens=length)
        assert len(result.token_ids) == length
        return push.call_count

    assert pushes(100) < 11 * pushes(10)


def test_a_function_that_uses_the_package_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(rayresume)) is rayresume
    task = cloudpickle.dumps(lambda: print(rayresume.generate.__name__))
    program = "import pickle, sys; pickle.load(sys.stdin.buffer)()"
    assert subprocess.run([sys.executable, "-c", program], input=task, capture_output=True).stdout == b"generate\n"
