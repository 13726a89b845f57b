"""A pipeline's settings: what it loads, how it is laid out, and its timeouts."""

import os
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rayresume.core.options import Count, Positive, Real, check_names
from rayresume.core.validation import invalid, validated
from rayresume.engine.supervisor import Timeouts
from rayresume.errors import UsageError

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=True)]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(lambda dtype: str(dtype).removeprefix("torch."))
]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    stages: Positive | Annotated[list[Positive], Field(min_length=1)] | Literal["auto"] = "auto"
    spares: Annotated[Count, Field(le=64)] = 0
    gpus_per_stage: Annotated[Real, Field(ge=0)] | None = None
    tensor_parallel: Positive = 1
    dtype: Dtype = "auto"
    exact: bool = True
    prefix_cache: bool = True

    max_model_len: Positive | None = None
    max_live_requests: Positive = 256
    max_batch_tokens: Positive = 512
    kv_cache_bytes: Annotated[int, Field(gt=0)] | None = None

    revision: str | None = None
    trust_remote_code: bool = False
    adapters: dict[str, str | os.PathLike[str]] = {}
    storage_options: dict[str, Any] | None = Field(None, repr=False)

    frozen_timeout: Seconds = Timeouts.frozen
    stuck_timeout: Seconds = Timeouts.stuck
    capacity_timeout: Seconds = Timeouts.capacity
    load_timeout: Seconds = Timeouts.load
    store_timeout: Seconds = Timeouts.store
    progress: bool = True

    @model_validator(mode="after")
    def _check_gpus(self) -> "Settings":
        if (self.gpus_per_stage or 0) > self.tensor_parallel:
            reason = "a stage uses more than one GPU only through tensor_parallel"
            raise invalid("gpus_per_stage", self.gpus_per_stage, reason)
        if self.tensor_parallel > 1 and 0 < (self.gpus_per_stage or 0) < self.tensor_parallel:
            reason = f"tensor_parallel={self.tensor_parallel} needs a whole GPU for each rank"
            raise invalid("gpus_per_stage", self.gpus_per_stage, reason)
        return self

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts(
            self.frozen_timeout, self.stuck_timeout, self.capacity_timeout, self.load_timeout, self.store_timeout
        )


def parse_settings(given: dict[str, Any]) -> Settings:
    """Check the settings that a caller gave. None leaves one at its default."""
    for name in given.keys() - Settings.model_fields.keys():
        check_names([name], Settings.model_fields)
        raise UsageError(f"{name} is an option of a call, not of a pipeline. Pass it to generate() or stream().")
    return validated(Settings, {name: value for name, value in given.items() if value is not None})
