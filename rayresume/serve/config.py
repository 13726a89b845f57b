"""A server's configuration: the flags of `rayresume serve`, or the `args` of a Serve config."""

import os
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, SecretStr

from rayresume.core.options import Positive
from rayresume.core.request import Json
from rayresume.core.validation import validated
from rayresume.driver.settings import parse_settings
from rayresume.errors import UsageError
from rayresume.inputs.options import check_names
from rayresume.serve.collector import HttpError
from rayresume.storage.names import public_url

API_KEY = "RAYRESUME_API_KEY"


class ServerConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = Field(repr=False)  # A URL may hold credentials.
    name: Annotated[str, Field(pattern=r"^[^/]+$")]  # the model's name to clients
    run_dir: str | None = Field(None, repr=False)
    take_over: bool = False
    api_key: Annotated[SecretStr, Field(min_length=1)] | None = Field(None, repr=False)
    require_api_key: bool = False  # refuse to start without one
    allow_no_key: bool = False  # serve other machines without one

    keep_seconds: Annotated[float, Field(gt=0)] = 3600
    max_body_bytes: Positive = 2 << 20
    drain_seconds: Annotated[float, Field(ge=0)] = 30
    max_file_bytes: Positive = 100 << 20
    max_sequences: Positive = 1024  # running or waiting

    settings: dict[str, Any] = Field({}, repr=False)  # of the pipeline
    options: dict[str, Any] = {}  # for what a request leaves out

    @property
    def names(self) -> list[str]:
        """The names of the model and its adapters."""
        return [self.name, *(self.settings.get("adapters") or ())]


def with_key_of_this_node(config: ServerConfig) -> ServerConfig:
    """A Serve config is built in a Ray task on any node, which may lack the variable. So the replica reads it again."""
    if config.api_key is None:
        config = configure(**dict(config))
    if config.api_key is None and config.require_api_key:
        raise UsageError(f"require_api_key is set, but {API_KEY} is not. Set it on the head node before Ray starts.")
    return config


def configure(**given: Any) -> ServerConfig:
    """None leaves a field at its default."""
    name = public_url(str(given.get("model"))).rstrip("/").rpartition("/")[2]
    defaults = {"name": name, "api_key": os.environ.get(API_KEY)}
    config = validated(ServerConfig, defaults | {name: value for name, value in given.items() if value is not None})
    check_names(config.options)
    if config.name in parse_settings(config.settings).adapters:
        raise UsageError(f"The model and an adapter are both named {config.name!r}.")
    return config


def options_of(config: ServerConfig, name: str | None) -> Json:
    """The options that a model name selects. The name is never used as a path."""
    if name in (None, config.name, public_url(config.model)):
        return {}
    if name in config.names:
        return {"adapter": name}
    message = f"The model {name!r:.80} is not served here. This server has {', '.join(config.names)}."
    raise HttpError(404, message, "model", "model_not_found")
