"""What a job would take, without loading the model's weights."""

import math

from rayresume.core.planning.batch_limits import default_limits
from rayresume.core.planning.shape import ModelShape
from rayresume.core.planning.sizing import GIB, GPU_GIB, Gpus, Sizing
from rayresume.core.request import Json
from rayresume.driver.run import COMMIT_EVERY, SWEEP_EVERY
from rayresume.driver.settings import Settings
from rayresume.entrypoints.batch.spec import InputSpec
from rayresume.errors import UsageError
from rayresume.journal.log import Log
from rayresume.journal.ownership import HEARTBEAT
from rayresume.journal.recorder import RECORD_EVERY, ActivationRecorder
from rayresume.model.loader.medusa import MedusaSource
from rayresume.model.loader.source import ModelSource, open_source
from rayresume.worker.inspection import describe, open_speculator

HOUR = 3600
TOKEN_BYTES = 20  # about: a token is written when it is new, when its request finishes, and into the results


def gpus_of(gpu: str, most: int | None) -> Gpus:
    """`gpu` is a name or a number of GiB."""
    if named := Gpus.named(gpu):
        return named._replace(most=most)
    try:
        if 0 < (size := float(gpu.upper().removesuffix("GIB"))) < 2**20:
            return Gpus(size * GIB, size * GIB, most)
    except ValueError:
        pass
    raise UsageError(f"Unknown GPU {gpu!r}. Give its memory in GiB, or one of {', '.join(GPU_GIB)}.")


def open_model(model: str, settings: Settings) -> ModelSource:
    return open_source(
        model,
        revision=settings.revision,
        storage_options=settings.storage_options,
        trust_remote_code=settings.trust_remote_code,
        weights=False,
    )


def plan_input(source: ModelSource, settings: Settings, input: InputSpec, options: Json) -> Json:
    from rayresume.driver.processing import input_processor
    from rayresume.entrypoints.batch.adapters import ModelNames
    from rayresume.entrypoints.batch.survey import survey
    from rayresume.inputs.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(source)
    with input.open(options, settings.storage_options) as file:
        virtual_tokens, speculator = dict.fromkeys(settings.adapters, 0), _speculator(source, settings)
        processor = input_processor(source, settings, tokenizer, virtual_tokens, speculator)
        names = ModelNames(source.name, list(settings.adapters), options.get("adapter"))
        return survey(file, processor, tokenizer, options, names)


def plan(source: ModelSource, settings: Settings, gpus: Gpus | None, tokens_per_second: float) -> Json:
    """The split, each stage's memory, and the journal's traffic if prompts and answers add up to that rate."""
    ranks = settings.tensor_parallel
    shape = describe(source, ranks, settings.quantization, _speculator(source, settings))
    length = shape.length_limit(settings.max_model_len)
    share = 1 if settings.gpus_per_stage is None else settings.gpus_per_stage / ranks
    sizing = Sizing(shape, length, settings.dtype, share, ranks, settings.batch_limits().max_live_requests)
    gpus = gpus if share else None
    *shorter, split = sizing.splits(settings.stages, settings.min_stages, gpus)
    limits = settings.batch_limits(default_limits(sizing, [*shorter, split], gpus))
    workers, per_gpu = len(split) * ranks, math.floor(1 / share + 1e-9) if share else 0
    replicas = settings.replicas
    if replicas == "auto":
        replicas = max(1, gpus.most * per_gpu // workers) if gpus and gpus.most else 1
    needed = math.ceil(replicas * workers / per_gpu) if share else 0
    if gpus and gpus.most is not None and needed > gpus.most:
        what = f"{replicas} replicas of " * (replicas > 1) + f"{len(split)} stages"
        raise UsageError(f"Too few GPUs: {what} need {needed}, and there are {gpus.most}.")
    return {
        "model": source.name,
        "dtype": sizing.arithmetic,
        "max_model_len": length,
        **limits._asdict(),
        "replicas": replicas,
        "min_stages": len(split) - len(shorter),
        "gpus": needed,
        "gpu_bytes": gpus and round(gpus.smallest),
        "stages": [_stage(sizing, layers, gpus) for layers in split],
        "prefix_cache": _prefix_cache(shape, settings),
        "journal": _journal(sizing.boundary_bytes, len(split) - 1, replicas, tokens_per_second),
    }


def _speculator(source: ModelSource, settings: Settings) -> MedusaSource | str | None:
    return open_speculator(source, settings.speculator, settings.storage_options)


def _prefix_cache(shape: ModelShape, settings: Settings) -> Json:
    obstacles = {
        "prefix_cache=False": not settings.prefix_cache,
        "the model's recurrent state holds only the end of a sequence": shape.recurrent,
        "the model keeps a cache of its own for each sequence": not shape.paged,
    }
    reason = next((reason for reason, applies in obstacles.items() if applies), None)
    return {"enabled": reason is None, "reason": reason}


def _stage(sizing: Sizing, layers: range, gpus: Gpus | None) -> Json:
    spare, each = gpus and max(0, sizing.spare_bytes(layers, gpus.smallest)), sizing.kv_bytes(layers)
    return {
        "layers": [layers.start, layers.stop],
        "weight_bytes": sizing.weight_bytes(layers),
        "kv_bytes_per_token": each,
        "cache_bytes": spare,
        "cache_tokens": spare // each if isinstance(spare, int) and each else None,
    }


def _journal(boundary_bytes: int, boundaries: int, replicas: int, tokens_per_second: float) -> Json:
    """Leaves out repacking, which depends on how much the requests' lengths differ."""
    tokens = tokens_per_second * HOUR
    records = boundaries * max(
        replicas * HOUR / RECORD_EVERY, tokens * boundary_bytes / ActivationRecorder.OBJECT_BYTES
    )
    commits, sweeps = HOUR / COMMIT_EVERY, HOUR / SWEEP_EVERY
    compactions = max(commits / Log.MAX_ENTRIES, tokens * TOKEN_BYTES / Log.MAX_BYTES)
    requests = {
        "put": records + commits + HOUR / HEARTBEAT + 2 * compactions,
        "get": records,
        "list": sweeps + 2 * compactions,
        "delete": sweeps * bool(boundaries) + 2 * compactions,
    }
    return {
        "tokens_per_second": tokens_per_second,
        "activation_bytes_per_token": boundaries * boundary_bytes,
        "bytes_per_hour": round(tokens * (boundaries * boundary_bytes + TOKEN_BYTES)),
        "requests_per_hour": {kind: round(count) for kind, count in requests.items()},
    }
