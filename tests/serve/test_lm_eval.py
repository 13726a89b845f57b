"""lm-evaluation-harness, which the tests don't install, against the server and against transformers."""

import json

import pytest

from tests.in_process import LocalDriver
from tests.serve.local import Local

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    {"question": "The capital of Italy is", "choices": ["Rome", "a kind of cheese", "Oslo"], "answer": 0},
    {"question": "Water freezes at", "choices": ["100 °C", "0 °C"], "answer": 1},
    {"question": "Two and two make", "choices": ["five", "twenty-two", "four"], "answer": 2},
]


@pytest.mark.slow
def test_local_completions_gives_the_log_likelihoods_of_the_hf_backend(tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {"data_files": {"test": str(tmp_path / "data.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_choice": "choices"}
    task |= {"doc_to_target": "answer", "metric_list": [{"metric": "acc"}]}
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))
    tasks = pytest.importorskip("lm_eval.tasks").TaskManager(include_path=str(tmp_path), include_defaults=False)

    def scores(backend, **arguments):
        found = lm_eval.simple_evaluate(backend, arguments, tasks=["quiz"], task_manager=tasks, device="cpu")
        return [score for sample in found["samples"]["quiz"] for score in sample["filtered_resps"]]

    with Local(MODEL, driver=LocalDriver) as server:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        ours = scores("local-completions", model="tiny", base_url=url, tokenizer=MODEL, tokenizer_backend="huggingface")
    stock = scores("hf", pretrained=MODEL, dtype="float32")
    assert len(ours) == 8 and [greedy for _, greedy in ours] == [greedy for _, greedy in stock]
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in stock], abs=1e-3)
