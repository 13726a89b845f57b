"""The files that no output may replace: whatever a job reads, and a run's own."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from rayresume.core.request import Json
from rayresume.entrypoints.batch.reading.locations import expand, would_include
from rayresume.entrypoints.batch.small_files import read_text
from rayresume.entrypoints.batch.spec import InputSpec
from rayresume.entrypoints.batch.writing.outputs import OutputFile
from rayresume.errors import JournalError, UsageError
from rayresume.journal.format import ACTIVATIONS, JOURNAL_KEY, STATUS
from rayresume.journal.reader import read_run, read_state, require_run
from rayresume.storage.names import public_url
from rayresume.storage.store import Store, open_store
from rayresume.storage.urls import Url, local_path

# The key of a run's own file. A server's run also has files/ and batches/. A user may keep other files beside these.
RUN_KEY = re.compile(rf"{JOURNAL_KEY}|{ACTIVATIONS}/.+\.safetensors|files/file-.+|batches/batch_.+")
MODEL_CONFIGS = ("config.json", "adapter_config.json")
MODEL_FILE = re.compile(
    r"(.*config|tokenizer|vocab|.*tokens(_map)?|chat_template|.*\.index)\.json"
    r"|(merges|vocab)\.txt|.*\.(safetensors|bin|jinja|model)"
)

Folder = str | os.PathLike[str]


def check_job_files(output: str, input: InputSpec, options: Json, storage_options: dict[str, Any] | None) -> None:
    """Refuse an output that is the job's input, template, system message or schema, or a file of a local model."""
    target = OutputFile(output)
    target.check_is_not(*input.locations)
    input.check_apart(output=output)
    path = local_path(output)
    is_local_file = output != "-" and path is not None and path.is_file()

    # The output may still be one of a folder's files: through a link, or with the suffix of another format.
    for given in input.locations:
        may_hold_it = is_local_file if local_path(given) else would_include(given, None, output)
        if not may_hold_it:
            continue
        try:
            locations = expand(given, input.format, storage_options or {})
        except UsageError:  # The folder has been moved or emptied since the job ran.
            continue
        target.check_is_not(*(location.url.text for location in locations))
    if path is None or not is_local_file:
        return

    # A run records these texts and not their paths, so their files are known by their content.
    texts = {
        "template": input.prompting.template,
        "system message": input.prompting.system,
        "schema": options.get("json_schema"),
    }
    for what, text in texts.items():
        if isinstance(text, str) and _holds(path, text):
            raise UsageError(f"The output {target.name} holds the job's {what}. Give it another name.")

    if MODEL_FILE.fullmatch(path.name) and any(path.with_name(name).exists() for name in MODEL_CONFIGS):
        raise UsageError(f"The output {target.name} is a file of a model. Give it another name.")


def _holds(path: Path, text: str) -> bool:
    try:
        return read_text("--output", str(path)).strip() == text.strip()
    except UsageError:  # The file is large or binary.
        return False


def check_run_files(output: str, run_dir: Folder | None, storage_options: dict[str, Any] | None) -> None:
    """Refuse an output that is a file of any run. The run in `run_dir` may not have begun yet."""
    if Url(output).is_web:
        return
    own = None if run_dir is None else _resolved(os.fspath(run_dir))
    whole = _resolved(output)
    if whole == own:
        raise UsageError(f"The output {public_url(output)} is the run directory. Give a file's name.")
    # Any folder above the output may be a run directory.
    for slash in re.finditer("/", whole):
        folder = whole[: slash.start()]
        if not RUN_KEY.fullmatch(whole[slash.end() :]):
            continue
        if folder == own or _is_run(folder, storage_options):
            raise UsageError(f"The output {public_url(output)} is a file of the run in {folder}. Give it another name.")


def _resolved(location: str) -> str:
    path = local_path(location)
    return str(path.resolve()) if path else public_url(location).rstrip("/")


def _is_run(folder: str, storage_options: dict[str, Any] | None) -> bool:
    with contextlib.suppress(JournalError):  # The run.json may be some other program's.
        return read_run(open_store(folder or "/", storage_options)) is not None
    return False


def check_run_dir(run_dir: Folder, input: InputSpec, options: Json, storage_options: dict[str, Any] | None) -> None:
    """A run writes over the status file in its directory, so that may not be a file that the job reads."""
    status = f"{os.fspath(run_dir).rstrip('/')}/{STATUS}"
    input.check_apart(run_dir=run_dir)
    try:
        check_job_files(status, input, options, storage_options)
    except UsageError:
        raise UsageError(
            f"The run would replace {public_url(status)}, which the job reads. Use another run_dir."
        ) from None


def check_output_of_run(output: str, store: Store, storage_options: dict[str, Any] | None) -> None:
    """Check an output for a command that has only the run directory. This covers the run's first and latest input."""
    fields = require_run(store)
    check_run_files(output, store.url, storage_options)
    latest = read_state(store, fields["id"]).input or {}
    for batch in (fields.get("batch"), latest.get("batch")):
        if batch:
            check_job_files(output, InputSpec.from_json(batch), batch["options"], storage_options)
