"""What programs may count on: the names, signatures, settings, options, flags and routes that the manual shows.

A name is pinned only if the part of the manual that describes its owner shows it as code. So this test also fails when
a pinned name leaves the manual. A pinned line never changes or goes.
`python -m tests.test_public_surface` adds new ones.
"""

import dataclasses
import inspect
import re
from collections import Counter
from importlib import import_module
from pathlib import Path
from unittest import mock

import typer

import rayresume
from rayresume.__main__ import app
from rayresume.core import request, stats
from rayresume.core.options import Options
from rayresume.driver.settings import Settings
from rayresume.journal.view import RunView
from rayresume.serve.app import application
from rayresume.serve.config import ServerConfig
from tests import manual

FIXTURE = Path(__file__).parent / "fixtures/public-surface.txt"

API = manual.read("docs/api.md")
CALLS = manual.section("docs/api.md", "Calls")
RESULTS = manual.section("docs/api.md", "Results")
STATS = manual.section("docs/api.md", "Stats")
OPTIONS = API + manual.read("docs/structured-output.md")
CHAOS = manual.section("docs/guarantees.md", "Trying it")
RESUMABLE = manual.read("docs/resumable.md")
SERVING = manual.read("docs/serving.md")
REFERENCE = manual.read("docs/reference.md")

# Each module, class or path, with the text that describes it.
MODULES = {rayresume: API + RESUMABLE, rayresume.chaos: CHAOS}
CLASSES = {
    rayresume.Pipeline: CALLS,
    RunView: CALLS,
    rayresume.Result: RESULTS,
    rayresume.Chunk: RESULTS,
    request.Output: RESULTS,
    stats.Stats: STATS,
    stats.ReplicaStats: STATS,
    stats.StageStats: STATS,
    stats.Worker: STATS,
    stats.Recovery: STATS,
    rayresume.chaos.Strike: CHAOS,
}
IMPORT_PATHS = {"rayresume.kernels.threads:warm_up": REFERENCE, "rayresume.serve.deployment:build": SERVING}
CONSTRUCTED_BY_USERS = (rayresume.Pipeline, rayresume.Request)


def signature(name, function, text):
    """The function, and each parameter that a caller must give or that the text shows."""
    yield name
    shown = manual.names(text)
    parameters = list(inspect.signature(function).parameters.values())
    if parameters and parameters[0].name == "self":
        del parameters[0]
    for place, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{name}(**)"
        elif parameter.default is parameter.empty or parameter.name in shown:
            position = f" at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({parameter.replace(annotation=parameter.empty)}){position}"


def module_names(module, text):
    for name in manual.names(text).intersection(module.__all__):
        value = getattr(module, name)
        qualified = f"{module.__name__}.{name}"
        if inspect.isclass(value) and value not in CONSTRUCTED_BY_USERS:
            yield qualified
        else:
            yield from signature(qualified, value, text)


def class_members(kind, text):
    names = set(dir(kind)) - set(dir(tuple))
    names.update(getattr(kind, "_fields", ()))
    if dataclasses.is_dataclass(kind):
        names.update(field.name for field in dataclasses.fields(kind))
    for name in names & manual.names(text):
        member = getattr(kind, name, None)
        qualified = f"{kind.__name__}.{name}"
        if inspect.isfunction(member):
            yield from signature(qualified, member, text)
        else:
            yield qualified


def model_fields(title, model, text):
    for name in manual.names(text).intersection(model.model_fields):
        field = model.model_fields[name]
        yield f"{title} {name}" if field.is_required() else f"{title} {name}={field.default!r}"


def flags():
    shown = manual.names(REFERENCE)
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            for flag in parameter.opts + parameter.secondary_opts:
                if flag.startswith("-") and flag in shown:
                    yield f"rayresume {name} {flag}"


def routes():
    shown = manual.code(SERVING)
    for route in application(mock.Mock()).routes:
        path = re.sub(r"\{(\w+).*?\}", lambda match: match[1].upper(), route.path)  # The manual writes {id} as ID.
        for method in route.methods:
            if f"{method} {path}" in shown:
                yield f"{method} {route.path}"


def surface():
    for module, text in MODULES.items():
        yield from module_names(module, text)
    for kind, text in CLASSES.items():
        yield from class_members(kind, text)
    for path, text in IMPORT_PATHS.items():
        if path in text:
            module, _, name = path.partition(":")
            yield from signature(path, getattr(import_module(module), name), text)
    yield from model_fields("setting", Settings, API)
    yield from model_fields("option", Options, OPTIONS)
    yield from model_fields("serve argument", ServerConfig, SERVING)
    yield from flags()
    yield from routes()


def pinned_lines():
    return set(FIXTURE.read_text().splitlines())


def test_the_public_surface_is_the_pinned_one():
    pinned = pinned_lines()
    documented = set(surface())
    assert not pinned - documented, "these have changed, or have gone from the code or the manual"
    assert not documented - pinned, "these are new in the manual, and will have to be kept"


def test_no_class_name_stands_for_two_things():
    sources = (path.read_text() for path in Path(rayresume.__file__).parent.rglob("*.py"))
    names = Counter(name for text in sources for name in re.findall(r"^class (\w+)", text, re.MULTILINE))
    assert names["Scheduler"] == 1 and not [name for name, count in names.items() if count > 1]


if __name__ == "__main__":
    lines = sorted(pinned_lines().union(surface()))
    FIXTURE.write_text("".join(f"{line}\n" for line in lines))
