"""A list of prompts in memory as a call's input."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from rayresume.core.code import CODE, PickledCallable
from rayresume.core.options import DEPLOYMENT_OPTIONS
from rayresume.core.request import Chunk, Json, Request, Result
from rayresume.core.rules import rules_of
from rayresume.driver.call import Call, CallSpec, Event, Finished
from rayresume.driver.driver import Driver
from rayresume.driver.revisions import recorded_run
from rayresume.errors import UsageError
from rayresume.inputs.options import resolve
from rayresume.outputs.chunks import StreamChunker


def as_requests(prompts: Any) -> list[Request]:
    """A lone prompt of any kind counts as a list of one."""
    if hasattr(prompts, "columns") or hasattr(prompts, "column_names"):
        raise UsageError(
            f"prompts is a whole table ({type(prompts).__name__}). Pass the column that holds the prompts."
        )
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | Request):
        prompts = [prompts]
    elif isinstance(prompts, Mapping | bytes | set) or not isinstance(prompts, Iterable):
        raise UsageError(f"prompts must be a prompt or a list of them, not a {type(prompts).__name__}.")
    items = list(prompts)
    if items and (all(isinstance(i, Integral) for i in items) or all(isinstance(i, Mapping) for i in items)):
        items = [items]
    requests = [item if isinstance(item, Request) else Request(item) for item in items]

    seen = set()
    for number, request in enumerate(requests):
        if isinstance(request.id, bool) or not isinstance(request.id, str | int | None):
            raise UsageError(f"A request's id must be a string or an integer, not {request.id!r:.40}.")
        if (id := number if request.id is None else request.id) in seen:
            raise UsageError(f"Two requests have the id {id!r}.")
        seen.add(id)
    return requests


class Prompts:
    """Checked when made, so that a bad option is refused before any work."""

    def __init__(self, driver: Driver, prompts: Any, options: Json, **how: Any) -> None:
        self._driver, self.requests = driver, as_requests(prompts)
        run_dir = how.get("run_dir")
        rules = rules_of(recorded_run(run_dir, driver.settings.storage_options))
        shared = resolve(driver.defaults, options, rules=rules)
        digest = hashlib.sha256()
        code: list[Json] = []  # each request's, by option
        for request in self.requests:
            own = resolve(driver.defaults, options, request.options, rules=rules) if request.options else shared
            code.append({name: getattr(own, name) for name in CODE if getattr(own, name)})
            has_own = request.options.keys() - DEPLOYMENT_OPTIONS
            stored = [own.identity(), request.options.get("seed") is not None] if has_own else None
            digest.update(_canonical([request.id, request.prompt, stored, sorted(code[-1])]))
        shipped = _for_each_callable(code, _ship)
        self._spec = CallSpec(
            options,
            digest.hexdigest(),
            len(self.requests),
            own_options=[request.options for request in self.requests if request.options],
            code=shipped.__getitem__ if any(code) else None,
            identity=_identity_of(code) if any(code) and run_dir is not None else {},
            **how,
        )
        self._call = Call(driver, self._spec)
        self.abandon = self._call.abandon

    def results(self) -> list[Result]:
        results: dict[int, Result] = {}
        if self.requests:
            with self._call as call:
                results.update(call.stored())
                results.update(event for event in self._drive(call) if isinstance(event, Finished))
        return [results[number] for number in range(len(self.requests))]

    def chunks(self) -> Iterator[Chunk]:
        if self.requests:
            with self._call as call:
                for number, result in call.stored():
                    yield from StreamChunker(number).finished(result)
                yield from (event for event in self._drive(call) if isinstance(event, Chunk))

    def _drive(self, call: Call) -> Iterator[Event]:
        return call.drive(call.prepare(n, request) for n, request in enumerate(self.requests) if call.before.wants(n))


def _canonical(value: Any) -> bytes:
    def plain(odd: Any) -> Any:
        return odd.tolist() if hasattr(odd, "tolist") else dict(odd) if isinstance(odd, Mapping) else type(odd).__name__

    try:
        return json.dumps(value, sort_keys=True, default=plain).encode()
    except (TypeError, ValueError):  # no prompt looks like this, so it will fail on its own
        return b"?"


def _for_each_callable(code: list[Json], convert: Callable[[Any], Any]) -> list[Json]:
    """`code` with its callables converted. One that many requests share is converted once."""
    distinct = {id(each): each for own in code for callables in own.values() for each in callables}
    converted = {key: convert(each) for key, each in distinct.items()}
    return [{name: tuple(converted[id(each)] for each in own[name]) for name in own} for own in code]


def _identity_of(code: list[Json]) -> Json:
    from rayresume.driver.code_identity import code_identity  # it imports torch

    digests = _for_each_callable(code, code_identity)
    identity = {}
    for name in CODE:
        distinct = {digest for own in digests for digest in own.get(name, ())}
        if len(distinct) == 1:  # it is stored as it is, so that a user can claim it as a `run_identity`
            identity[name] = distinct.pop()
        elif distinct:
            identity[name] = hashlib.sha256(_canonical([own.get(name) for own in digests])).hexdigest()
    return identity


def _ship(code: Callable[..., Any]) -> PickledCallable:
    from rayresume.executor.ray.cluster import pickled

    try:
        return PickledCallable(pickled(code))
    except Exception as error:
        raise UsageError(f"{' and '.join(CODE)} run on the last stage, so they must pickle: {error}") from None
