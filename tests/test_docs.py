"""The manual's links resolve, and it lists every flag, setting, option and environment variable."""

import re

import pytest
import typer.main

from rayresume.__main__ import app
from rayresume.core.options import Options
from rayresume.driver.settings import Settings
from tests import manual
from tests.manual import ROOT

REFERENCE = "docs/reference.md"
COMMANDS = typer.main.get_command(app).commands


def source_text():
    paths = [*ROOT.glob("rayresume/**/*.py"), *ROOT.glob("cluster/*.*")]
    return "\n".join(path.read_text() for path in paths)


@pytest.mark.parametrize("page", manual.pages())
def test_every_relative_link_resolves(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", manual.prose(manual.read(page))):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists() or (anchor and anchor not in manual.anchors(target)):
            broken.append(link)
    assert not broken


def test_the_pages_that_the_code_mentions_exist():
    mentioned = set(re.findall(r"docs/[\w-]+\.md", source_text()))
    assert mentioned and mentioned <= set(manual.pages())


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_has_the_flags_of_each_command_and_no_others(command):
    text = manual.section(REFERENCE, command)
    for group in re.findall(r"\(#(\w+)-flags\)", text):
        text += manual.section(REFERENCE, f"{group.capitalize()} flags")
    documented = {name for name in manual.names(text) if re.match(r"--?[a-z]", name)}

    flags = set()
    for parameter in COMMANDS[command].params:
        flags.update(name for name in parameter.opts + parameter.secondary_opts if name.startswith("-"))
    assert documented == flags


def test_the_reference_has_the_environment_variables():
    source = source_text()
    ours = set(re.findall(r"\bRAYRESUME_[A-Z_]+", source))
    read_by_name = set(re.findall(r"""environ(?:\.get\(|\[)["'](\w+)["'](?!\] = )""", source))
    documented = manual.names(manual.section(REFERENCE, "Environment variables"))
    assert ours == {name for name in documented if name.startswith("RAYRESUME_")}
    assert read_by_name <= documented


def test_the_manual_has_every_setting_and_option():
    documented = manual.names(manual.read("docs/api.md") + manual.read("docs/structured-output.md"))
    assert set(Settings.model_fields) <= documented
    assert set(Options.model_fields) - documented == {"rules"}  # Admission sets it, and no user can.
