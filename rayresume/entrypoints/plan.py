"""What a job would take, without loading the model's weights."""

import contextlib
import math

from rayresume.core.planning.batch_limits import default_limits
from rayresume.core.planning.shape import ModelShape
from rayresume.core.planning.sizing import GIB, GPU_GIB, Gpus, Sizing
from rayresume.core.request import Json
from rayresume.driver.run import COMMIT_EVERY, SWEEP_EVERY
from rayresume.driver.settings import Settings
from rayresume.entrypoints.batch.spec import InputSpec
from rayresume.errors import UsageError
from rayresume.journal.catalog import ActivationIndex
from rayresume.journal.log import Log
from rayresume.journal.ownership import HEARTBEAT
from rayresume.journal.recorder import RECORD_EVERY, ActivationRecorder
from rayresume.model.loader.medusa import MedusaSource
from rayresume.model.loader.source import ModelSource, open_source
from rayresume.worker.inspection import describe, open_speculator

HOUR = 3600
# About how much a token adds to the journal. It is written when new, when its request finishes, and into the results.
# The list prices of S3 Standard in dollars. Deletes are free.
REQUEST_PRICE = 0.005 / 1000  # of a PUT or a LIST
BYTE_PRICE = 0.023 / 2**30 / 730  # for an hour
TOKEN_BYTES = 20


def gpus_of(gpu: str, most: int | None) -> Gpus:
    """`gpu` is a name or a number of GiB, and `most` is how many there can be."""
    named = Gpus.named(gpu)
    if named:
        return named._replace(most=most)
    with contextlib.suppress(ValueError):
        size = float(gpu.upper().removesuffix("GIB"))
        if 0 < size < 2**20:
            return Gpus(smallest=size * GIB, largest=size * GIB, most=most)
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
    """Tokenize a job's rows, and count what they come to."""
    from rayresume.driver.processing import input_processor
    from rayresume.entrypoints.batch.adapters import ModelNames
    from rayresume.entrypoints.batch.survey import survey
    from rayresume.inputs.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(source)
    with input.open(options, settings.storage_options) as file:
        virtual_tokens = dict.fromkeys(settings.adapters, 0)
        processor = input_processor(source, settings, tokenizer, virtual_tokens, _speculator(source, settings))
        names = ModelNames(base=source.name, adapters=list(settings.adapters), default_adapter=options.get("adapter"))
        return survey(file, processor, tokenizer, options, names)


def plan(source: ModelSource, settings: Settings, gpus: Gpus | None, tokens_per_second: float) -> Json:
    """The split, each stage's memory, and the journal's traffic if prompts and answers add up to that rate."""
    ranks = settings.tensor_parallel
    shape = describe(source, ranks, settings.quantization, _speculator(source, settings))
    length = shape.length_limit(settings.max_model_len)
    # This is one worker's share of a GPU. It is 0 on CPUs.
    share = 1 if settings.gpus_per_stage is None else settings.gpus_per_stage / ranks
    if share == 0:
        gpus = None
    sizing = Sizing(
        shape=shape,
        max_model_len=length,
        dtype=settings.dtype,
        kv_cache_dtype=settings.kv_cache_dtype,
        share=share,
        ranks=ranks,
        max_sequences=settings.batch_limits().max_live_requests,
    )
    # The last split is the one to use. Those before it have fewer stages, for when there are too few GPUs.
    *shorter, split = sizing.splits(settings.stages, settings.min_stages, gpus)
    limits = settings.batch_limits(default_limits(sizing, [*shorter, split], gpus))
    replicas, needed = _replicas_and_gpus(settings, len(split), share, gpus)
    stages = [_stage(sizing, layers, gpus) for layers in split]
    capacities = [stage["cache_tokens"] for stage in stages if stage["cache_tokens"] is not None]
    live_tokens = replicas * min([limits.max_live_requests * length, *capacities])
    return {
        "model": source.name,
        "dtype": sizing.arithmetic,
        "max_model_len": length,
        **limits._asdict(),
        "replicas": replicas,
        "min_stages": len(split) - len(shorter),
        "gpus": needed,
        "gpu_bytes": round(gpus.smallest) if gpus else None,
        "stages": stages,
        "prefix_cache": _prefix_cache(shape, settings),
        "journal": _journal(sizing.boundary_bytes, len(split) - 1, replicas, tokens_per_second, live_tokens),
    }


def _replicas_and_gpus(settings: Settings, stages: int, share: float, gpus: Gpus | None) -> tuple[int, int]:
    """The number of replicas, and of the GPUs that they need. It refuses a plan that needs more than there can be."""
    replicas = 1 if settings.replicas == "auto" else settings.replicas
    if share == 0:
        return replicas, 0
    workers_per_replica = stages * settings.tensor_parallel
    workers_per_gpu = math.floor(1 / share + 1e-9)
    most = gpus.most if gpus else None
    if settings.replicas == "auto" and most:
        replicas = max(1, most * workers_per_gpu // workers_per_replica)
    needed = math.ceil(replicas * workers_per_replica / workers_per_gpu)
    if most is not None and needed > most:
        what = f"{replicas} replicas of {stages} stages" if replicas > 1 else f"{stages} stages"
        raise UsageError(f"Too few GPUs: {what} need {needed}, and there are {most}.")
    return replicas, needed


def _speculator(source: ModelSource, settings: Settings) -> MedusaSource | str | None:
    return open_speculator(source, settings.speculator, settings.storage_options)


def _prefix_cache(shape: ModelShape, settings: Settings) -> Json:
    reason = None
    if not settings.prefix_cache:
        reason = "prefix_cache=False"
    elif not shape.paged or (shape.encoder_layers and settings.adapters):
        reason = "the model keeps a cache of its own for each sequence"
    return {"enabled": reason is None, "reason": reason}


def _stage(sizing: Sizing, layers: range, gpus: Gpus | None) -> Json:
    bytes_per_token = sizing.kv_bytes(layers)
    cache_bytes = None
    cache_tokens = None
    if gpus:
        cache_bytes = max(0, sizing.spare_bytes(layers, gpus.smallest))
        if bytes_per_token:
            cache_tokens = cache_bytes // bytes_per_token
    return {
        "layers": [layers.start, layers.stop],
        "weight_bytes": sizing.weight_bytes(layers),
        "kv_bytes_per_token": bytes_per_token,
        "cache_bytes": cache_bytes,
        "cache_tokens": cache_tokens,
    }


def _journal(boundary_bytes: int, boundaries: int, replicas: int, tokens_per_second: float, live_tokens: int) -> Json:
    """The journal's traffic in an hour, its peak size and its cost. `live_tokens` is the most that can be running.

    It leaves out repacking, and the requests that end before their record is written. Both depend on their lengths.
    """
    tokens = tokens_per_second * HOUR
    # A record is written when it is due or when it is full, whichever comes first.
    records_due = replicas * HOUR / RECORD_EVERY
    records_full = tokens * boundary_bytes / ActivationRecorder.OBJECT_BYTES
    records = boundaries * max(records_due, records_full)
    commits = HOUR / COMMIT_EVERY
    sweeps = HOUR / SWEEP_EVERY
    deleting_sweeps = sweeps if boundaries else 0
    compactions = max(commits / Log.MAX_ENTRIES, tokens * TOKEN_BYTES / Log.MAX_BYTES)
    requests = {
        "put": records + commits + HOUR / HEARTBEAT + 2 * compactions,
        "get": 0,  # Only a recovery reads.
        "list": 2 * compactions,
        "delete": deleting_sweeps + 2 * compactions,
    }
    # A young object stays whole, and an older one for as long as some share of it is live.
    young_tokens = tokens_per_second * SWEEP_EVERY * (ActivationIndex.REPACK_AFTER + 1)
    peak_bytes = boundaries * boundary_bytes * (young_tokens + live_tokens / ActivationIndex.REPACK_BELOW)
    return {
        "tokens_per_second": tokens_per_second,
        "activation_bytes_per_token": boundaries * boundary_bytes,
        "bytes_per_hour": round(tokens * (boundaries * boundary_bytes + TOKEN_BYTES)),
        "requests_per_hour": {kind: round(count) for kind, count in requests.items()},
        "peak_activation_bytes": round(peak_bytes),
        "dollars_per_hour": round((requests["put"] + requests["list"]) * REQUEST_PRICE + peak_bytes * BYTE_PRICE, 4),
    }
