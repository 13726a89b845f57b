"""`rayresume serve`."""

import contextlib
import importlib
import signal
import sys
from typing import Annotated, Any

from typer import Option

from rayresume.entrypoints.cli import flags
from rayresume.errors import UsageError


@flags.grouped(settings=flags.settings, options=flags.options)
def serve(
    model: flags.Model,
    settings: dict[str, Any],
    options: dict[str, Any],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    name: Annotated[str | None, Option(help="The model's name to clients. Default: the last part of --model.")] = None,
    run_dir: Annotated[str | None, Option(help="Keep the run here, so that answers outlive a restart.")] = None,
    api_key: Annotated[str | None, Option(help="What clients must send. Default: $RAYRESUME_API_KEY.")] = None,
    allow_no_key: Annotated[
        bool, Option("--allow-no-key", help="Serve other machines with no API key. Anyone can then use the model.")
    ] = False,
    keep_seconds: Annotated[float | None, Option(help="How long answers are kept. Default: 3600.")] = None,
    max_body_bytes: Annotated[int | None, Option(help="A larger body gets 413. Default: 2 MiB.")] = None,
    max_sequences: Annotated[int | None, Option(help="Running or waiting; more get 429. Default: 1024.")] = None,
    max_file_bytes: Annotated[int | None, Option(help="A larger upload gets 413. Default: 100 MiB.")] = None,
    drain_seconds: Annotated[float | None, Option(help="For requests to finish on SIGTERM. Default: 30.")] = None,
    take_over: flags.TakeOver = False,
) -> None:
    """Answer OpenAI and Triton clients over HTTP. Decoding options apply to what a request leaves out."""
    from rayresume.serve.config import configure

    config = configure(
        model=model,
        name=name,
        api_key=api_key,
        allow_no_key=allow_no_key,
        run_dir=run_dir,
        take_over=take_over,
        settings=settings,
        options=options,
        keep_seconds=keep_seconds,
        max_body_bytes=max_body_bytes,
        max_sequences=max_sequences,
        max_file_bytes=max_file_bytes,
        drain_seconds=drain_seconds,
    )
    try:
        importlib.import_module("ray.serve")
    except ImportError as error:
        raise UsageError(f"serve needs Ray Serve: pip install 'ray[serve]'. {error}") from None
    from rayresume.serve.launch import launch

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):  # A signal is the normal way to stop a server.
        launch(config, host, port, _announce)


def _announce(line: str) -> None:
    print(f"rayresume: {line}", file=sys.stderr, flush=True)
