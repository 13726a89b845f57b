"""`rayresume clean`."""

from typing import Annotated

from typer import Argument, Option

from rayresume.entrypoints.cli import flags


def clean(
    folder: Annotated[
        str | None, Argument(help="A run, or a folder or URL with runs in it. Default: where unnamed runs go.")
    ] = None,
    older_than: Annotated[
        float | None,
        Option(metavar="HOURS", min=0, help="Spare runs that were active since. Default: 24 if unnamed, 0 if named."),
    ] = None,
    uncollected: Annotated[
        bool, Option("--uncollected", help="Remove abandoned unnamed runs even if some requests had finished.")
    ] = False,
    weights: Annotated[bool, Option("--weights", help="Also empty this machine's cache of weights.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    storage_option: flags.StorageOptions = None,
) -> None:
    """Remove abandoned unnamed runs and leftover activations. Results and running runs stay."""
    from rayresume.driver.call import default_store
    from rayresume.entrypoints.report.words import one_line, size
    from rayresume.journal.cleaning import clean
    from rayresume.storage import weight_cache
    from rayresume.storage.store import open_store

    root = open_store(default_store() if folder is None else folder, flags.storage_options(storage_option))
    freed = 0
    seconds = None if older_than is None else older_than * 3600
    for verdict in clean(root, seconds, uncollected, dry_run):
        freed += verdict.size
        if verdict.removed:
            verb = "would remove" if dry_run else "removed"
            print(one_line(f"{verdict.url}: {verb} {verdict.removed} ({size(verdict.size)})."))
        if verdict.kept_because:
            print(one_line(f"{verdict.url}: kept, because {verdict.kept_because}."))

    frees = "Would free" if dry_run else "Freed"
    cached = weight_cache.size()
    limit = weight_cache.limit()
    evicted = 0
    if weights:
        evicted = weight_cache.evict(0, dry_run=dry_run)
    elif folder is None:
        evicted = weight_cache.evict(limit, dry_run=dry_run)
    line = f"The weight cache in {weight_cache.root()} holds {size(cached)} of {size(limit)}."
    if evicted:
        line += f" {frees} {size(evicted)}."
    elif cached:
        line += " --weights empties it."
    print(line)
    print(f"{frees} {size(freed)} in {root.url}.")
