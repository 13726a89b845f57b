"""A list of prompts in memory as a call's input."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from rayresume.core.code import CODE, PickledCallable
from rayresume.core.options import DEPLOYMENT_OPTIONS, Options
from rayresume.core.request import Chunk, Json, Request, Result
from rayresume.core.rules import rules_of
from rayresume.driver.call import Call, Event, Finished
from rayresume.driver.call_spec import CallSpec
from rayresume.driver.driver import Driver
from rayresume.driver.revisions import recorded_run
from rayresume.errors import UsageError
from rayresume.inputs.options import resolve
from rayresume.outputs.chunks import StreamChunker


def as_requests(prompts: Any) -> list[Request]:
    """The requests in whatever a caller passed as prompts. A lone prompt of any kind counts as a list of one."""
    requests = [item if isinstance(item, Request) else Request(item) for item in _as_list(prompts)]
    _check_ids(requests)
    return requests


def _as_list(prompts: Any) -> list[Any]:
    if hasattr(prompts, "columns") or hasattr(prompts, "column_names"):
        raise UsageError(
            f"prompts is a whole table ({type(prompts).__name__}). Pass the column that holds the prompts."
        )
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | Request):
        return [prompts]
    if isinstance(prompts, Mapping | bytes | set) or not isinstance(prompts, Iterable):
        raise UsageError(f"prompts must be a prompt or a list of them, not a {type(prompts).__name__}.")
    items = list(prompts)
    is_token_ids = all(isinstance(item, Integral) for item in items)
    is_chat = all(isinstance(item, Mapping) for item in items)
    if items and (is_token_ids or is_chat):
        return [items]
    return items


def _check_ids(requests: list[Request]) -> None:
    seen = set()
    for number, request in enumerate(requests):
        if isinstance(request.id, bool) or not isinstance(request.id, str | int | None):
            raise UsageError(f"A request's id must be a string or an integer, not {request.id!r:.40}.")
        request_id = number if request.id is None else request.id
        if request_id in seen:
            raise UsageError(f"Two requests have the id {request_id!r}.")
        seen.add(request_id)


class Prompts:
    """A call on a list of prompts. It checks them when it is made, so that a bad option is refused before any work."""

    def __init__(self, driver: Driver, prompts: Any, options: Json, **how: Any) -> None:
        """`how` has further fields of the `CallSpec`."""
        self._driver = driver
        self.requests = as_requests(prompts)
        run_dir = how.get("run_dir")
        rules = rules_of(recorded_run(run_dir, driver.settings.storage_options))
        shared = resolve(driver.defaults, options, rules=rules)
        digest = hashlib.sha256()
        code: list[Json] = []  # each request's custom processors and criteria, by the name of their option
        for request in self.requests:
            resolved = resolve(driver.defaults, options, request.options, rules=rules) if request.options else shared
            own_code = {name: getattr(resolved, name) for name in CODE if getattr(resolved, name)}
            code.append(own_code)
            digest.update(_fingerprint(request, resolved, own_code))
        shipped = _for_each_callable(code, _ship)
        has_code = any(code)
        self._spec = CallSpec(
            options=options,
            inputs=digest.hexdigest(),
            total=len(self.requests),
            own_options=[request.options for request in self.requests if request.options],
            code=shipped.__getitem__ if has_code else None,
            identity=_identity_of(code) if has_code and run_dir is not None else {},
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
        admissions = (
            call.prepare(number, request) for number, request in enumerate(self.requests) if call.before.wants(number)
        )
        return call.drive(admissions)


def _fingerprint(request: Request, resolved: Options, code: Json) -> bytes:
    """One request's part of the digest of a call's inputs."""
    own_options = None
    if request.options.keys() - DEPLOYMENT_OPTIONS:
        has_own_seed = request.options.get("seed") is not None
        own_options = [resolved.identity(), has_own_seed]
    return _canonical([request.id, request.prompt, own_options, sorted(code)])


def _canonical(value: Any) -> bytes:
    try:
        return json.dumps(value, sort_keys=True, default=_as_plain).encode()
    except (TypeError, ValueError):  # No valid prompt looks like this, so its request will fail on its own.
        return b"?"


def _as_plain(value: Any) -> Any:
    """What stands in JSON for a value that has no form there."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return type(value).__name__


def _for_each_callable(code: list[Json], convert: Callable[[Any], Any]) -> list[Json]:
    """`code` with its callables converted. One that many requests share is converted once."""
    converted: dict[int, Any] = {}

    def convert_once(function: Callable[..., Any]) -> Any:
        if id(function) not in converted:
            converted[id(function)] = convert(function)
        return converted[id(function)]

    return [{name: tuple(map(convert_once, functions)) for name, functions in own.items()} for own in code]


def _identity_of(code: list[Json]) -> Json:
    """The part of a run's identity that stands for its custom code."""
    from rayresume.driver.code_identity import code_identity  # It imports torch.

    digests = _for_each_callable(code, code_identity)
    identity = {}
    for name in CODE:
        distinct = {digest for own in digests for digest in own.get(name, ())}
        if len(distinct) == 1:  # A lone digest is stored as it is, so that a user can claim it as a `run_identity`.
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
