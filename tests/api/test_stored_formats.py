"""A run directory of each format version opens, and the call that wrote it resumes it.

The fixtures are never rewritten. For a new version, run this file as a module to add one.
"""

import json
import shutil
from pathlib import Path

import pytest

import rayresume
from rayresume import Request
from rayresume.journal.format import VERSION, encode_run
from tests.in_process import pipeline
from tests.pipelines import stock_tokens

FIXTURES = Path(__file__).parents[1] / "fixtures"
OPTIONS = {"max_new_tokens": 120, "top_k": 8}
PROMPTS = [
    Request([1, 2, 3], id="finished", max_new_tokens=2, logprobs=1, prompt_logprobs=0),
    Request([], id="failed"),
    Request([4, 5, 6], logprobs=0),
    Request([7, 8], temperature=0.9, num_return_sequences=2),
    Request([9], num_beams=2),
]


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_an_interrupted_run_is_resumed(version, tmp_path):
    folder = shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "copy")
    streamed, run = json.loads((folder / "streamed.json").read_text()), rayresume.open_run(folder / "run")
    stored, status = run.results(), run.status()
    assert (status["state"], status["requests"]) == ("interrupted", {"total": 5, "done": 2, "failed": 1})
    assert [(result.id, len(result.token_ids)) for result in stored] == [("finished", 2), ("failed", 0)]
    assert (len(stored[0].prompt_logprobs), len(stored[0].outputs[0].top_logprobs)) == (3, 2)

    with pipeline(folder / "model") as pipe:
        results = pipe.generate(PROMPTS, folder / "run", **OPTIONS)
        seed = json.loads((folder / "run/run.json").read_text())["seed"]
        fresh = pipe.generate(PROMPTS, seed=seed, do_sample=False, **OPTIONS)  # as top_k alone was, under its rules

    tokens = [[output.token_ids for output in result.outputs] for result in results]
    assert results[:2] == stored and tokens == [[output.token_ids for output in result.outputs] for result in fresh]
    assert tokens[2] == stock_tokens(folder / "model", [[4, 5, 6]], max_new_tokens=120)
    for index, output, offset, ids in streamed:
        assert tokens[index][output][offset : offset + len(ids)] == ids


if __name__ == "__main__":
    import time

    from rayresume.core.request_state import RequestState
    from rayresume.journal.log import Log
    from tests.tiny import tiny_model

    # Slowly, and with early compactions, so that there are objects of every kind.
    RequestState.add_sample = lambda *args, add=RequestState.add_sample: time.sleep(0.03) or add(*args)
    Log.MAX_ENTRIES, folder = 3, FIXTURES / f"format-{VERSION}"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "vocab_size": 32, "num_hidden_layers": 2}
    tiny_model(folder / "model", "llama", eos_token_id=None, **sizes)
    with rayresume.Pipeline(folder / "model", stages=2) as pipe:
        stream = pipe.stream(PROMPTS, folder / "run", **OPTIONS)
        chunks = [next(stream) for _ in range(80)]
        stream.close()
    (folder / "streamed.json").write_text(
        json.dumps([[c.index, c.output_index, c.offset, c.token_ids] for c in chunks])
    )
    fields = json.loads((folder / "run/run.json").read_text()) | {"model": "model"}  # no path of this machine
    (folder / "run/run.json").write_bytes(encode_run({k: v for k, v in fields.items() if k != "sha256"}))
