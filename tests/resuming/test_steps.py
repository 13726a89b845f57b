"""The quick steps of one `generate` take short cuts, which must never hide a change."""

import itertools
import random
import signal
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, MaxLengthCriteria
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from rayresume import resumable
from rayresume.resumable import kv_rows, saver
from rayresume.resumable.module_part import ModulePart
from tests.resuming.interrupting import assert_same, interrupt, kill, on_call, records, resume, run
from tests.resuming.test_transformers import LAST_LAYER, build, generate
from tests.tiny import tiny_config


@pytest.mark.parametrize("how", [interrupt, partial(kill, number=signal.SIGTERM)], ids=["exception", "SIGTERM"])
def test_a_larger_models_quick_passes_are_recorded_whole_and_all_skipped(how, tmp_path, as_a_larger_model):
    sample = partial(generate, do_sample=True, max_new_tokens=12)
    how(build, sample, tmp_path, stop_at=("transformer.h.2", 9))
    assert records(tmp_path) == ["0"] * 9
    tokens, started = run(build, sample, tmp_path)
    assert started.count("") == 3
    assert_same(tokens, run(build, sample)[0])


@pytest.mark.parametrize("search", [{"do_sample": True}, {"num_beams": 2}])
def test_the_checks_between_steps_are_put_off_unless_a_callback_runs_there(
    search, tmp_path, monkeypatch, as_a_larger_model
):
    def checks(tokens, **callbacks):
        seen.clear()
        run(build, partial(generate, max_new_tokens=tokens, min_new_tokens=tokens, **search, **callbacks), tmp_path)
        return len(seen)

    seen = []
    intact = ModulePart.intact
    monkeypatch.setattr(ModulePart, "intact", lambda part: seen.append(part) or intact(part))
    assert checks(5) == checks(9) < checks(14)
    for callbacks in (
        {"logits_processor": [lambda _, scores: scores]},
        {"prefix_allowed_tokens_fn": lambda *_: [4, 5]},
    ):
        assert checks(9, **callbacks) == checks(5, **callbacks) + 2 * 4
    work = partial(generate, max_new_tokens=9, min_new_tokens=9, **search)
    assert resume(build, work, tmp_path, ("transformer.h.1", 7)).count("") == 2


@pytest.mark.parametrize("what", ["an attribute", "a config", "a weight"])
def test_a_change_while_the_checks_are_put_off_gets_no_stale_output(what, tmp_path, as_a_larger_model):
    def changing(model):
        def change():
            if next(steps) == 4:
                model.transformer.h[0].attn.scaling *= 9 if what == "an attribute" else 1
                model.config.output_hidden_states = what == "a config"
                if what == "a weight":
                    model.transformer.ln_f.bias.data += 1

        steps = itertools.count()
        on_call(model, change)  # as another thread might
        return generate(model, max_new_tokens=9, min_new_tokens=9)

    interrupt(build, changing, tmp_path, stop_at=("transformer.h.1", 7))
    assert len(records(tmp_path)) <= 2
    plain = partial(generate, max_new_tokens=9, min_new_tokens=9, output_logits=True, return_dict_in_generate=True)
    assert_same(run(build, plain, tmp_path)[0].logits, run(build, plain)[0].logits)


def test_a_model_that_changes_itself_late_in_a_generation_resumes_exactly(tmp_path, as_a_larger_model):
    def with_dynamic_rope():
        rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
        return AutoModelForCausalLM.from_config(
            tiny_config("llama", max_position_embeddings=8, rope_parameters=rope)
        ).eval()

    def logits(model):
        options = {"max_new_tokens": 12, "min_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(torch.tensor([[5, 6, 7]]), **options).logits

    resume(with_dynamic_rope, logits, tmp_path, ("model.layers.1", 9))


def test_steps_are_saved_when_the_block_ends_and_a_later_change_drops_only_the_last_few(tmp_path, as_a_larger_model):
    def twice(model):
        generate(model, max_new_tokens=22, min_new_tokens=22)
        model.generation_config.repetition_penalty = 1.3
        return generate(model, max_new_tokens=2, min_new_tokens=2)

    for folder, job in ((tmp_path / "once", partial(generate, max_new_tokens=9, min_new_tokens=9)), (tmp_path, twice)):
        model = build()
        with resumable(model, folder, keep=True), torch.no_grad():
            job(model)
    assert len(records(tmp_path / "once")) == 9 and 22 - saver.MOST_PASSES_PUT_OFF < len(records(tmp_path)) < 22


def test_a_change_after_each_generation_drops_steps_only_once(tmp_path, as_a_larger_model):
    def sweep(model):
        outputs = []
        for penalty in (1.1, 1.2, 1.3, 1.4):
            model.generation_config.repetition_penalty = penalty
            outputs.append(nine_logits(model))
        return outputs

    assert resume(build, sweep, tmp_path, ("transformer.h.2", 35)).count("") == saver.MOST_PASSES_PUT_OFF + 1


def test_no_record_is_used_while_a_check_is_put_off(tmp_path, as_a_larger_model):
    def logits(model, change=False, count=8):
        def changing(*_):
            if change and next(steps) == 3:  # after the layers have run, so that the cache stays the same
                model.transformer.ln_f.bias.data += 1

        steps = itertools.count()
        on_call(model.lm_head, changing)
        options = {
            "max_new_tokens": count,
            "min_new_tokens": count,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        return generate(model, **options).logits

    run(build, logits, tmp_path, keep=True)
    run(build, partial(logits, count=4), tmp_path)  # its clean exit removes the first steps' records
    assert len(records(tmp_path)) == 4
    changed = partial(logits, change=True)
    assert_same(run(build, changed, tmp_path)[0], run(build, changed)[0])


def nine_logits(model):
    return generate(model, max_new_tokens=9, min_new_tokens=9, output_logits=True, return_dict_in_generate=True).logits


def with_cache(model, cache):
    options = {"max_new_tokens": 9, "min_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}
    return generate(model, cache=cache, **options).logits


def test_a_step_does_not_keep_the_keys_that_it_has_replaced(tmp_path, as_a_larger_model):
    def job(model):
        cache = DynamicCache()
        keys = []
        on_call(model.transformer.h[0], lambda: cache.layers and keys.append(weakref.ref(cache.layers[0].keys)))
        on_call(model.transformer.h[1], lambda: keys and held.append(keys[-1]() is not None))
        return with_cache(model, cache)

    held = []
    run(build, job, tmp_path, keep=True)
    assert held == [False] * 8
    actual, started = run(build, job, tmp_path)
    assert started == []
    assert_same(actual, run(build, nine_logits)[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["t5", "sliding", "mamba"])
def test_steps_resume_with_caches_that_stay_slide_or_change_in_place(kind, mode, tmp_path, as_a_larger_model):
    stop_at = LAST_LAYER.get(kind, "model.layers.2"), 7
    assert resume(partial(build, kind), nine_logits, tmp_path, stop_at, mode=mode).count("") == 2


@pytest.mark.parametrize("rewrites", [False, True], ids=["appended to", "rewritten"])
def test_a_cache_edited_unseen_between_steps_gets_no_stale_output(rewrites, tmp_path, monkeypatch, as_a_larger_model):
    def job(model, factor):
        def between_steps(*args, **kwargs):  # as another thread might
            if next(steps) == 4:
                cache.layers[0].values.data[:, :, 1].mul_(factor)
                edits.append(factor)
            return is_long_enough(*args, **kwargs)

        def rewrite():
            cache.layers[0].values = cache.layers[0].values + rewrites

        cache = DynamicCache()
        steps = itertools.count()
        monkeypatch.setattr(MaxLengthCriteria, "__call__", between_steps)
        on_call(model.transformer.h[1], lambda: cache.get_seq_length(1) == edited_length and rewrite())
        return with_cache(model, cache)

    is_long_enough = MaxLengthCriteria.__call__
    edits = []
    edited_length = run(build, partial(generate, max_new_tokens=4, min_new_tokens=4))[0].shape[1]
    run(build, partial(job, factor=50), tmp_path, keep=True)
    actual, started = run(build, partial(job, factor=1), tmp_path)
    assert edits == [50, 1] and started.count("") == 8  # every step since the last check
    assert_same(actual, run(build, partial(job, factor=1))[0])


def test_a_model_that_rewrites_its_cache_loses_one_step_of_each_generation(tmp_path, as_a_larger_model):
    def job(model):
        caches = []
        on_call(model.transformer.h[1], lambda: setattr(caches[-1].layers[0], "keys", caches[-1].layers[0].keys * 2))
        return [caches.append(DynamicCache()) or with_cache(model, caches[-1]) for _ in range(2)]

    assert resume(build, job, tmp_path, ("transformer.h.2", 17)).count("") == 2 + 1


def test_a_pass_of_your_own_after_a_generation_is_checked_at_once(tmp_path, as_a_larger_model):
    def job(model):
        def edit():
            if cache.get_seq_length() == 15:
                cache.layers[0].keys.mul_(2)

        cache = DynamicCache()
        on_call(model.transformer.h[1], edit)
        with_cache(model, cache)
        model(torch.tensor([[1], [2]]), cache=cache)
        cache.layers[0].keys[..., :14, :].div_(2)
        return cache.layers[0].keys

    run(build, job, tmp_path, keep=True)
    assert_same(run(build, job, tmp_path)[0], run(build, job)[0])


@pytest.mark.parametrize("is_copied", [False, True], ids=["kept", "then copied between steps"])
def test_a_cache_that_is_rewritten_late_gets_no_stale_output(is_copied, tmp_path, monkeypatch, as_a_larger_model):
    def job(model):
        def change(length, factor):
            if cache.get_seq_length() == length:
                cache.layers[0].keys = cache.layers[0].keys * factor

        def between_steps(*args, **kwargs):
            change(11 if is_copied else None, 1)
            return is_long_enough(*args, **kwargs)

        cache = DynamicCache()
        monkeypatch.setattr(MaxLengthCriteria, "__call__", between_steps)
        on_call(model.transformer.h[1], partial(change, 10, 2))
        return with_cache(model, cache)

    is_long_enough = MaxLengthCriteria.__call__
    assert resume(build, job, tmp_path, ("transformer.h.2", 8)).count("") == 8


def test_an_edit_of_one_generations_cache_leaves_the_next_described_by_rows(tmp_path, as_a_larger_model):
    def twice(model):
        cache = DynamicCache()
        with_cache(model, cache)
        cache.layers[0].keys.zero_()
        return nine_logits(model)

    run(build, twice, tmp_path, keep=True)
    assert len(list(tmp_path.glob("calls/kv*"))) == 8


def test_rows_added_unseen_between_steps_get_no_stale_output(tmp_path, monkeypatch, as_a_larger_model):
    def job(model, adds):
        def between_steps(*args, **kwargs):  # as another thread might
            if adds and cache.get_seq_length() == 9:
                for layer in cache.layers:
                    for tensor in (layer.keys, layer.values):
                        tensor.data = torch.cat([tensor, tensor[..., :1, :]], -2)
            return is_long_enough(*args, **kwargs)

        cache = DynamicCache()
        monkeypatch.setattr(MaxLengthCriteria, "__call__", between_steps)
        return with_cache(model, cache)

    is_long_enough = MaxLengthCriteria.__call__
    run(build, partial(job, adds=True), tmp_path, keep=True)
    assert_same(run(build, partial(job, adds=False), tmp_path)[0], run(build, nine_logits)[0])


def test_a_step_reads_only_the_rows_that_it_adds(tmp_path, monkeypatch, as_a_larger_model):
    def rows_read(tokens):
        read.clear()
        run(build, partial(generate, max_new_tokens=tokens, min_new_tokens=tokens), tmp_path)
        return sum(read)

    read = []
    rows = kv_rows._rows
    monkeypatch.setattr(kv_rows, "_rows", lambda *args: read.append(args[2] - args[1]) or rows(*args))
    assert rows_read(9) - rows_read(5) == 4 * len(build().transformer.h) * 2


def test_a_cache_with_full_and_sliding_layers(tmp_path, as_a_larger_model):
    def job(model):
        cache = DynamicCache()
        cache.layers += [DynamicLayer(), DynamicSlidingWindowLayer(64), DynamicLayer()]
        return with_cache(model, cache), cache

    assert resume(build, job, tmp_path, ("transformer.h.2", 7), keep=True).count("") == 2
    assert len(list(tmp_path.glob("calls/kv*"))) == 8


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_steps_resume_with_a_cache_that_is_reordered_or_cropped(options, tmp_path, as_a_larger_model):
    def job(model):
        return model.generate(
            torch.tensor([[5, 6, 5, 6, 5]]), max_new_tokens=12, return_dict_in_generate=True, **options
        )

    passes = run(build, job)[1].count("")
    assert resume(build, job, tmp_path, ("transformer.h.2", passes - 1), keep=True).count("") == 1
    assert len(list(tmp_path.glob("calls/kv*"))) == passes - 1


def test_what_steps_draw_from_python_and_numpy_is_restored(tmp_path, as_a_larger_model):
    def job(model):
        on_call(model.lm_head, lambda: (random.random(), np.random.randn()))
        return nine_logits(model), random.random(), np.random.randn()

    assert resume(build, job, tmp_path, ("transformer.h.2", 8)).count("") == 1


def test_a_part_is_recorded_again_once_the_steps_are_over(tmp_path, as_a_larger_model):
    def job(model):
        return nine_logits(model), model.transformer.wte(torch.tensor([4]))

    run(build, job, tmp_path, keep=True)
    assert run(build, job, tmp_path)[1] == []
