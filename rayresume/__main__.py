"""The `rayresume` command. A subcommand does its imports when it runs, so that `--help` and `status` are quick."""

import logging
import sys

import typer

from rayresume.entrypoints.cli import chaos, clean, doctor, export, generate, plan, report, run, salvage, status
from rayresume.errors import RayResumeError, ResumableError
from rayresume.serve.command import serve
from rayresume.storage.names import redact

INTERRUPTED = 130  # the code that typer exits with after Ctrl-C

app = typer.Typer(
    help="LLM inference on machines that fail.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(generate.generate)
app.command()(run.run)
app.command()(serve)
app.command()(status.status)
app.command()(plan.plan)
app.command()(export.export)
app.command()(report.report)
app.command()(clean.clean)
app.command()(salvage.salvage)
app.command()(chaos.chaos)
app.command()(doctor.doctor)


class _Stderr(logging.Handler):
    """A log handler that looks up `sys.stderr` for each line, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"rayresume: {self.format(record)}", file=sys.stderr, flush=True)


def main() -> None:
    log = logging.getLogger("rayresume")
    log.addHandler(_Stderr())
    log.propagate = False
    try:
        app(prog_name="rayresume")
    except RayResumeError as error:
        log.error("%s", redact(str(error)))
        sys.exit(error.exit_code)
    except SystemExit as leaving:
        if leaving.code == INTERRUPTED:
            sys.exit(ResumableError.exit_code)
        raise


if __name__ == "__main__":
    main()
