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
from rayresume.serve.errors import HttpError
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
    max_sequences: Positive = 1024  # It counts those that are running or waiting.

    settings: dict[str, Any] = Field({}, repr=False)  # the pipeline's settings
    options: dict[str, Any] = {}  # These apply where a request sets no value of its own.

    @property
    def names(self) -> list[str]:
        """The names of the model and its adapters."""
        adapters = self.settings.get("adapters") or ()
        return [self.name, *adapters]


def with_key_of_this_node(config: ServerConfig) -> ServerConfig:
    """Read the API key from this node's environment, if the configuration has none.

    A Serve config is built in a Ray task on any node, and that node may lack the variable.
    """
    if config.api_key is None:
        config = configure(**dict(config))
    if config.api_key is None and config.require_api_key:
        raise UsageError(f"require_api_key is set, but {API_KEY} is not. Set it on the head node before Ray starts.")
    return config


def configure(**given: Any) -> ServerConfig:
    """Check a configuration. A field that is given as None keeps its default."""
    model_url = public_url(str(given.get("model")))
    defaults = {"name": model_url.rstrip("/").rpartition("/")[2], "api_key": os.environ.get(API_KEY)}
    chosen = {name: value for name, value in given.items() if value is not None}
    config = validated(ServerConfig, defaults | chosen)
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
