"""What programs may count on: names, signatures, settings, options, flags and routes.

A line of the fixture never changes or goes once it is released. `python -m tests.test_public_surface` adds new ones.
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

FIXTURE = Path(__file__).parent / "fixtures/public-surface.txt"
NAMED_IN_DOCS = ("rayresume.kernels.threads:warm_up", "rayresume.serve.deployment:build")
RETURNED = (request.Output, stats.Stats, stats.ReplicaStats, stats.StageStats, stats.Worker, stats.Recovery, RunView)


def parameters(name, function):
    yield name
    for place, each in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        position = f" at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({each.replace(annotation=each.empty)}){position}"


def members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    inherited = dir(BaseException if issubclass(kind, BaseException) else tuple)
    for name in sorted({*fields, *getattr(kind, "_fields", ()), *set(dir(kind)).difference(inherited)}):
        if not name.startswith("_"):
            member, qualified = getattr(kind, name, None), f"{kind.__name__}.{name}"
            yield from parameters(qualified, member) if inspect.isfunction(member) else [qualified]


def surface():
    for module in (rayresume, rayresume.chaos):
        for name in module.__all__:
            value = getattr(module, name)
            is_called = not inspect.isclass(value) or value in (rayresume.Pipeline, rayresume.Request)
            yield from parameters(f"{module.__name__}.{name}", value) if is_called else [f"{module.__name__}.{name}"]
            yield from members(value) if inspect.isclass(value) else ()
    for kind in RETURNED:
        yield from members(kind)
    for path in NAMED_IN_DOCS:
        module, _, name = path.partition(":")
        yield from parameters(path, getattr(import_module(module), name))
    for title, model in (("setting", Settings), ("option", Options), ("serve argument", ServerConfig)):
        for name, field in model.model_fields.items():
            if (title, name) == ("option", "rules"):  # admission sets it, and no user can
                continue
            yield f"{title} {name}" + ("" if field.is_required() else f"={field.default!r}")
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield from (f"rayresume {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for route in application(mock.Mock()).routes:
        yield from (f"{method} {route.path}" for method in route.methods)


def test_the_public_surface_is_the_pinned_one():
    pinned, found = set(FIXTURE.read_text().splitlines()), set(surface())
    assert not pinned - found, "these have gone or changed"
    assert not found - pinned, "these are new, and will have to be kept"


def test_no_class_name_stands_for_two_things():
    sources = (path.read_text() for path in Path(rayresume.__file__).parent.rglob("*.py"))
    names = Counter(name for text in sources for name in re.findall(r"^class (\w+)", text, re.MULTILINE))
    assert names["Scheduler"] == 1 and not [name for name, count in names.items() if count > 1]


if __name__ == "__main__":
    FIXTURE.write_text("".join(f"{line}\n" for line in sorted({*FIXTURE.read_text().splitlines(), *surface()})))
