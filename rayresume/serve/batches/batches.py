"""OpenAI's batches. Each is a run of its own in the server's store, so the next server goes on in mid-sequence.

They run one at a time, oldest first, and give way to interactive requests.
"""

import contextlib
import logging
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import IO, NamedTuple

from rayresume.core.request import Json, Request
from rayresume.driver.call import Abandoned, Call, Finished, SetAside
from rayresume.driver.call_spec import CallSpec
from rayresume.driver.driver import Driver
from rayresume.entrypoints.batch.export import answers
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.entrypoints.batch.reading.rows import Row
from rayresume.entrypoints.batch.writing.encoders import json_bytes
from rayresume.entrypoints.openai.protocol import CHAT
from rayresume.errors import OwnershipError, ResumableError, StoreError, UsageError
from rayresume.inputs.admission import Admission
from rayresume.journal.format import RUN
from rayresume.journal.reader import read_run, read_state
from rayresume.serve import limits
from rayresume.serve.batches import set_aside
from rayresume.serve.batches.files import FileStore
from rayresume.serve.batches.objects import ObjectTable
from rayresume.serve.config import ServerConfig, options_of
from rayresume.serve.errors import HttpError
from rayresume.storage.scratch import path_from_start
from rayresume.storage.store import Store

log = logging.getLogger("rayresume")

FOLDER = "batches"
MAX_ROWS = 50_000
RETRY_AFTER = 5.0  # seconds
WANTED = ("validating", "in_progress")  # the statuses of a batch that is to be run
OPEN = (*WANTED, "cancelling")  # the statuses of a batch that has not ended
LEADING_BYTES = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # what may come before the first row: a BOM, or space in any UTF


def _errors(code: str, message: str) -> Json:
    return {"object": "list", "data": [{"code": code, "message": message}]}


class _Running(NamedTuple):
    batch_id: str
    call: Call


class BatchQueue:
    """The server's batches, and the thread that runs them. Its methods block, and any thread may call them."""

    def __init__(self, driver: Driver, config: ServerConfig, store: Store, files: FileStore) -> None:
        self._driver = driver
        self._config = config
        self._store = store
        self._files = files
        self._batches = ObjectTable(store, FOLDER, "batch")
        self._changed = threading.Condition()  # It also guards every change of a batch's status.
        self._closed = threading.Event()
        self._running: _Running | None = None
        self._thread = threading.Thread(target=self._work, name="rayresume-batches", daemon=True)
        self._thread.start()

    def all(self) -> list[Json]:
        return self._batches.all()

    def get(self, id: str) -> Json:
        return self._batches.get(id)

    def create(self, given: Json) -> Json:
        batch: Json = {
            "id": f"batch_{secrets.token_hex(12)}",
            "object": "batch",
            **given,
            "model": self._config.name,
            "status": "validating",
            "created_at": int(time.time()),
            "request_counts": {"total": 0, "completed": 0, "failed": 0},
        }
        with self._changed:
            self._files.get(batch["input_file_id"])  # It raises 404 for an unknown file.
            self._batches.put(batch)
            self._changed.notify()
        return batch

    def cancel(self, id: str) -> Json:
        with self._changed:
            status = self._status(id)
            if status not in (*OPEN, "cancelled"):
                raise HttpError(409, f"The batch has {status}, so it can't be cancelled.")
            if status == "validating":
                self._set_status(id, "cancelled")
            elif status == "in_progress":
                self._set_status(id, "cancelling")
            running = self._running
            if running and running.batch_id == id:
                running.call.abandon()
            return self.get(id)

    def delete_file(self, id: str) -> None:
        with self._changed:
            if any(batch["input_file_id"] == id and batch["status"] in OPEN for batch in self.all()):
                raise HttpError(409, "A batch that has not ended reads this file. Cancel it first.")
            self._files.delete(id)

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify()
            running = self._running
            if running:
                running.call.abandon()
        self._thread.join(10)

    def _status(self, id: str) -> str:
        return self.get(id)["status"]

    def _set_status(self, id: str, status: str, **fields: object) -> None:
        with self._changed:
            self._batches.put(self.get(id) | {"status": status, f"{status}_at": int(time.time()), **fields})

    # The worker

    def _next(self) -> Json | None:
        return next((batch for batch in self.all() if batch["status"] in OPEN), None)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed.is_set() or self._next())
                batch = self._next()
                if self._closed.is_set() or batch is None:
                    return
            try:
                self._process(batch["id"])
            except Exception as error:  # The store or the stages have failed. The batch stays as it is.
                if not self._closed.is_set():
                    log.warning("The batch %s will be tried again: %r", batch["id"], error)
                self._closed.wait(RETRY_AFTER)

    def _process(self, id: str) -> None:
        """Run a batch to its end, write its output files and delete its run."""
        run = self._store.child(f"{FOLDER}/{id}")
        try:
            with tempfile.TemporaryFile() as copy, self._open(id, copy) as file:
                while causes := self._run(id, run, file):
                    set_aside.add_causes(run, causes)
                if self._closed.is_set() or self._status(id) not in OPEN:
                    return
                results = self._write_results(id, run, file)
        except (UsageError, HttpError) as error:
            self._set_status(id, "failed", errors=_errors("invalid_batch", str(error)))
        except Exception as error:
            # These are no fault of the batch, which this server or the next can still finish.
            if isinstance(error, ResumableError | OwnershipError) or self._closed.is_set() or self._driver.error:
                raise
            log.exception("The batch %s has failed. The rows that had finished are in %s.", id, run.url)
            problem = f"The server failed on this batch, with {type(error).__name__}. Its log has the cause."
            self._set_status(id, "failed", errors=_errors("server_error", problem))
            return
        else:
            with self._changed:
                status = "completed" if self._status(id) in WANTED else "cancelled"
                self._set_status(id, status, errors=None, **results)
        with contextlib.suppress(StoreError):
            run.delete([RUN])  # This goes first, so that a half-deleted run is not taken for a run.
            run.delete(run.list())

    def _open(self, id: str, copy: IO[bytes]) -> Input:
        """The batch's rows, read from a local `copy` of its file."""
        file_id = self.get(id)["input_file_id"]
        for part in self._files.content(file_id):
            is_first = copy.tell() == 0
            # This also refuses a compressed file, whose content could be of any size.
            if is_first and not part.lstrip(LEADING_BYTES).startswith(b"{"):
                raise UsageError("The file is not JSON Lines.")
            copy.write(part)
        path = path_from_start(copy)
        try:
            file = Input(path, format="jsonl", job_options=self._config.options, limit=MAX_ROWS + 1, only_openai=True)
        except UsageError as error:
            raise UsageError(str(error).replace(str(path), file_id)) from None
        if file.count > MAX_ROWS:
            file.close()
            raise UsageError(f"The file has more than the limit of {MAX_ROWS:,} requests.")
        return file

    def _run(self, id: str, run: Store, file: Input) -> dict[int, str]:
        """Run until the batch is done or cancelled, the server stops, or rows that were set aside stop the run.

        Returns the cause for each of those rows. Once the causes are stored, the next call ends the rows.
        """
        spec = CallSpec(
            options=self._config.options,
            inputs=file.digest,
            total=file.count,
            run_dir=run.url,
            take_over=True,
            is_background=True,
        )
        given_up = set_aside.read_causes(run)
        with self._changed:
            if self._status(id) == "validating":
                self._set_status(id, "in_progress")
            if self._closed.is_set() or self._status(id) != "in_progress":
                return {}
            call = Call(self._driver, spec)
            self._running = _Running(id, call)
        causes = {}
        try:
            with contextlib.suppress(Abandoned), call:
                for event in self._drive(id, call, file, given_up):
                    causes[event.number] = event.reason
        except ResumableError as error:
            if not causes or isinstance(error, StoreError) or self._driver.error:
                raise
            return causes
        finally:
            self._running = None
        return {}

    def _drive(self, id: str, call: Call, file: Input, given_up: dict[int, str]) -> Iterator[SetAside]:
        """Run the rows that are left, and keep the batch's counts up to date. Yields the rows that are set aside."""
        before = call.before
        for number in given_up.keys() & before.live.keys():
            call.cancel(number)
        batch = self.get(id)
        counts = batch["request_counts"]  # It is changed in memory only. A restarted server counts again from the run.
        failed = before.failed + len(given_up.keys() - before.live.keys())
        counts.update(total=file.count, completed=before.done - failed, failed=failed)
        for event in call.drive(self._admissions(call, file, batch["endpoint"])):
            if isinstance(event, SetAside):
                yield event
            elif isinstance(event, Finished):
                has_failed = event.result.error or event.number in given_up
                counts["failed" if has_failed else "completed"] += 1

    def _admissions(self, call: Call, file: Input, endpoint: str) -> Iterator[Admission]:
        for row in file.rows(call.before.cursor):
            yield row.admission(partial(self._prepare, call, row, endpoint))

    def _prepare(self, call: Call, row: Row, endpoint: str, number: int, request: Request) -> Admission:
        """Tokenize a row. It has the same limits as an HTTP request, and a row that breaks one fails alone."""
        assert row.call is not None and request.id is not None
        processor = self._driver.processor
        try:
            if row.call.chat != (endpoint == CHAT):
                raise UsageError(f"The row's url is not the batch's endpoint, {endpoint}.")
            request.options |= options_of(self._config, row.call.body.model)
            options = processor.options(self._config.options, request.options)
            limits.check_sequences(options.width * row.call.copies, self._config.max_sequences)
            limits.check_options(request.options, options, options.width, processor.shape.vocab_size)
            limits.check_prompt("prompt", request.prompt, processor.max_model_len)
            admission = call.prepare(number, request)
            limits.check_prompt_scores(len(admission.prompt), options, row.call.copies)
            return admission
        except (UsageError, HttpError) as error:
            return Admission(number=number, id=request.id, prompt=[], error=str(error))

    def _write_results(self, id: str, run: Store, file: Input) -> Json:
        """Store the output file and the error file. Returns the batch's fields that name them and count their rows."""
        counts = {"output": 0, "error": 0}
        results: Json = {}
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            contents = {"output": output, "error": errors}
            for row in self._answers(run, file):
                kind = "error" if row["error"] else "output"
                contents[kind].write(json_bytes(row) + b"\n")
                counts[kind] += 1
            for kind, content in contents.items():
                if counts[kind]:
                    added = self._files.add(f"file-{id}-{kind}", f"{id}_{kind}.jsonl", "batch_output", content)
                    results[f"{kind}_file_id"] = added["id"]
        results["request_counts"] = {"total": file.count, "completed": counts["output"], "failed": counts["error"]}
        return results

    def _answers(self, run: Store, file: Input) -> Iterator[Json]:
        fields = read_run(run)
        if fields is None:  # The batch was cancelled before its run began.
            return
        fields["model"] = self._config.name
        rows, _ = answers(run, fields, read_state(run, fields["id"]), file, lambda: self._driver.tokenizer)
        yield from set_aside.with_causes(rows, run, file)
