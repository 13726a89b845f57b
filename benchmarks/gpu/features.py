"""Each feature once, on a small model: against stock transformers, and across a kill."""

import os
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

import rayresume
from benchmarks.gpu.bench import Bench, print_header, print_row, share_of_card
from benchmarks.gpu.feature_models import PROMPTS, Feature, Setup, setups
from rayresume.core.stats import Stats
from tests.pipelines import killed

NEW_TOKENS = 24
KILL_AT = 16  # tokens that the decoding rules see
CORES_FOR_A_PIPELINE = 2
FLOAT32_ERROR = 1e-3  # of a log-probability
ROUNDING_FACTOR = 3  # times the error of stock transformers in the same dtype
BYTE_FACTOR = 6  # times its error in bfloat16


def report(bench: Bench) -> None:
    """Nothing is timed, so the pipelines share the card and run side by side."""
    all_setups = setups(bench.scratch / "features")
    stages = bench.size.feature_stages
    share = share_of_card(round(0.9 / (stages * len(all_setups)), 2))
    print_header("Feature", "Log-probabilities off by", "Allowed", "After a kill")
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // CORES_FOR_A_PIPELINE)) as threads:
        runs = [threads.submit(_run_setup, setup, stages, share) for setup in all_setups]
    # Building a model changes torch's default dtype for all threads, and a pipeline builds one as it starts. So the
    # references wait until every pipeline has ended.
    failed = []
    for setup, run in zip(all_setups, runs, strict=True):
        for feature in setup.features:
            try:
                _report_feature(feature, run.result()[feature.name])
            except Exception:
                print_row(feature.name, "FAILED", "", "")
                print(traceback.format_exc())
                failed.append(feature.name)
    assert not failed, f"These features failed: {', '.join(failed)}."


class Outcome(NamedTuple):
    clean: list[rayresume.Result]
    struck: list[rayresume.Result]
    stats: Stats
    dtype: torch.dtype


def _run_setup(setup: Setup, stages: int, share: float) -> dict[str, Outcome]:
    """Each feature runs alone first. Then all run together, and one kill strikes them."""
    requests = {feature.name: _requests(feature) for feature in setup.features}
    with rayresume.Pipeline(setup.model, stages=stages, gpus_per_stage=share, progress=False, **setup.settings) as pipe:
        clean = {name: pipe.generate(own) for name, own in requests.items()}
        together = [request for own in requests.values() for request in own]
        struck = {each.id: each for each in killed(pipe, stages - 1, together, at=KILL_AT, cache_salt="struck")}
        stats = pipe.stats()
        return {
            name: Outcome(results, [struck[result.id] for result in results], stats, pipe.dtype)
            for name, results in clean.items()
        }


def _requests(feature: Feature) -> list[rayresume.Request]:
    options = {"max_new_tokens": NEW_TOKENS, "logprobs": 0} | feature.options
    return [rayresume.Request(prompt, f"{feature.name} {row}", **options) for row, prompt in enumerate(PROMPTS)]


def _report_feature(feature: Feature, outcome: Outcome) -> None:
    errors = []
    allowed = FLOAT32_ERROR
    factor, rounding = (BYTE_FACTOR, torch.bfloat16) if feature.rounds_to_bytes else (ROUNDING_FACTOR, outcome.dtype)
    for result in [*outcome.clean, *outcome.struck]:
        assert not result.error, result.error
        expected = _reference_logprobs(feature, result, outcome.dtype, torch.float32)
        rounded = _reference_logprobs(feature, result, outcome.dtype, rounding)
        allowed = max(allowed, factor * float((rounded - expected).abs().max()))
        chosen = expected[range(len(expected)), result.token_ids]
        errors.append(float((chosen - torch.tensor(result.logprobs)).abs().max()))
        if feature.is_greedy:
            errors.append(float((expected.amax(1) - chosen).max()) / 2)  # a near-tie has an error on either side
        feature.check(result, outcome.stats, outcome.dtype)
    assert max(errors) <= allowed, f"A log-probability is off by {max(errors):.1e}, where {allowed:.1e} is allowed."

    assert outcome.stats.exact, "The pipeline is not exact."
    assert outcome.struck == outcome.clean, "The kill changed a token or a log-probability."
    print_row(feature.name, f"{max(errors):.1e}", f"{allowed:.1e}", "same bits")


def _reference_logprobs(
    feature: Feature, result: rayresume.Result, stage_dtype: torch.dtype, dtype: torch.dtype
) -> torch.Tensor:
    """`[new tokens, vocabulary]`, from stock transformers in `dtype`, given the result's own tokens."""
    logits = feature.logits(result.prompt_token_ids, result.token_ids[:-1], stage_dtype, dtype)
    return logits[-len(result.token_ids) :].float().log_softmax(-1)
