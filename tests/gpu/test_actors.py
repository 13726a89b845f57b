"""The GPU's path in real actors, which take each step in two calls."""

import pytest

from tests.tiny import tiny_model

PROMPTS = [[3, 4, 5], [9, 8]]


def test_a_kill_changes_no_bit(tmp_path, device, dtype):
    pytest.importorskip("ray")
    import rayresume
    from tests.pipelines import killed

    model = tiny_model(tmp_path, "llama", num_hidden_layers=2, eos_token_id=None)
    settings = {"stages": 2, "dtype": dtype, "max_model_len": 16, "gpus_per_stage": 0.5 * (device.type == "cuda")}
    options = {"max_new_tokens": 5, "temperature": 1.0, "seed": 0}
    with rayresume.Pipeline(model, **settings) as pipe:
        assert all(runner.is_async and not runner.notes for runner in pipe._driver.fleet.monitor.runners)
        plain, scored = pipe.generate(PROMPTS, **options), pipe.generate(PROMPTS, output_logits=True, **options)
        assert [result.token_ids for result in plain] == [result.token_ids for result in scored]
        assert killed(pipe, 1, PROMPTS, at=6, output_logits=True, **options) == scored
        assert pipe.stats().exact and pipe.stats().stages[1].tokens_replayed >= 5
