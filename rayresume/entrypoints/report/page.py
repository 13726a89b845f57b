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

FAILURES = 20  # how many failed requests are shown


def page(store: Store) -> str:
    status = RunView(store).status()
    stored_status = read_status(store)
    run_id = require_run(store)["id"]
    state = read_state(store, run_id)
    failed = (record for record in read_finished(store, run_id, state) if record["error"] is not None)

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "duration": words.duration,
        "span": words.span,
        "one_line": words.one_line,
        "number": "{:,.0f}".format,
        "moment": _moment,
    }
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        url=store.url,
        status=status,
        drivers=stored_status.get("drivers", []),
        timeline=lay_out(stored_status),
        failures=list(islice(failed, min(FAILURES, state.failed))),
    )


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
