"""A server's configuration: the flags of `rayresume serve`, or the `args` of a Serve config."""

import os
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, SecretStr

from rayresume.core.options import Positive, check_names
from rayresume.core.validation import validated
from rayresume.entrypoints.settings import settle
from rayresume.errors import UsageError

API_KEY = "RAYRESUME_API_KEY"


class ServerConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str
    name: Annotated[str, Field(pattern=r"^[^/]+$")]  # the model's name to clients
    run_dir: str | None = None
    take_over: bool = False
    api_key: Annotated[SecretStr, Field(min_length=1)] | None = Field(None, repr=False)

    keep_seconds: Annotated[float, Field(gt=0)] = 3600
    max_body_bytes: Positive = 2 << 20
    max_sequences: Positive = 1024  # running or waiting

    settings: dict[str, Any] = Field({}, repr=False)  # of the pipeline
    options: dict[str, Any] = {}  # for what a request leaves out

    @property
    def names(self) -> list[str]:
        """The names of the model and its adapters."""
        return [self.name, *(self.settings.get("adapters") or ())]


def configure(**given: Any) -> ServerConfig:
    """None leaves a field at its default."""
    name = str(given.get("model")).rstrip("/").rpartition("/")[2]
    defaults = {"name": name, "api_key": os.environ.get(API_KEY)}
    config = validated(ServerConfig, defaults | {name: value for name, value in given.items() if value is not None})
    check_names(config.options)
    if config.name in settle(config.settings).adapters:
        raise UsageError(f"The model and an adapter are both named {config.name!r}.")
    return config
