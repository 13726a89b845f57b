"""`rayresume chaos`."""

from typing import Annotated

from typer import Option

from rayresume.entrypoints.cli import flags


def chaos(
    run: flags.RunArgument,
    every: Annotated[float, Option(help="Seconds between strikes, on average.")] = 20,
    count: Annotated[int | None, Option(help="Default: until the run is over.")] = None,
    action: Annotated[list[str] | None, Option(help="kill (the default) or freeze. May be repeated.")] = None,
    stage: Annotated[list[int] | None, Option(help="Default: any. May be repeated.")] = None,
    replica: Annotated[list[int] | None, Option(help="Default: any. May be repeated.")] = None,
    seed: Annotated[int | None, Option(help="Decides each pause, action and stage.")] = None,
    freeze_seconds: float = 30,
    storage_option: flags.StorageOptions = None,
) -> None:
    """Kill or freeze the stages of a running job."""
    from rayresume import chaos

    strikes = chaos.run(
        run,
        every=every,
        count=count,
        actions=action or ["kill"],
        stages=stage,
        replicas=replica,
        seed=seed,
        freeze_seconds=freeze_seconds,
        storage_options=flags.storage_options(storage_option),
    )
    for strike in strikes:
        target = f"stage {strike.stage}"
        if strike.replica or replica:
            target += f" of replica {strike.replica}"
        print(f"{strike.action} {target}: process {strike.pid} on {strike.host}", flush=True)
