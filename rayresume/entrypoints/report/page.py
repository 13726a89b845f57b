"""A run as one HTML page, with no scripts and nothing to fetch."""

from datetime import UTC, datetime
from importlib.resources import files
from itertools import islice

import jinja2

from rayresume.entrypoints.report import words
from rayresume.entrypoints.report.timeline import lay_out
from rayresume.journal.reader import read_finished, read_state, read_status, require_run
from rayresume.journal.view import RunView
from rayresume.storage.store import Store

FAILURES = 20  # shown


def page(store: Store) -> str:
    status, said, run_id = RunView(store).status(), read_status(store), require_run(store)["id"]
    state = read_state(store, run_id)
    failed = (record for record in read_finished(store, run_id, state) if record["error"] is not None)

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"duration": words.duration, "span": words.span, "one_line": words.one_line}
    environment.filters |= {"number": "{:,.0f}".format, "moment": _moment}
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        url=store.url,
        status=status,
        drivers=said.get("drivers", []),
        timeline=lay_out(said),
        failures=list(islice(failed, min(FAILURES, state.failed))),
    )


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
