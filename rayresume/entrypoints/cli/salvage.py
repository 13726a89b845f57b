"""`rayresume salvage`."""

from rayresume.entrypoints.cli import flags


def salvage(run: flags.RunArgument, storage_option: flags.StorageOptions = None) -> None:
    """Make a damaged run resumable again. What only the damaged objects held is computed anew."""
    from rayresume.journal.salvage import salvage
    from rayresume.storage.store import open_store

    kept = salvage(open_store(run, flags.storage_options(storage_option)))
    print(
        f"Kept {kept.results:,} results and {kept.live:,} requests under way; {kept.lost:,} start again. "
        "Repeat the original call to go on."
    )
