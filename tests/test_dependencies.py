"""pyproject.toml declares what the source imports, and allows no release older than the tested one."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = [
    Requirement(line)
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for line in group
]
COMES_WITH_TORCH = {"triton"}  # Each CUDA build of torch pins its own.


def imported_packages():
    for path in (ROOT / "rayresume").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_third_party_import_is_declared():
    imported = set(imported_packages()) - sys.stdlib_module_names - COMES_WITH_TORCH - {"rayresume"}
    declared, providers = {canonicalize_name(each.name) for each in DECLARED}, packages_distributions()
    undeclared = [name for name in imported if not declared & set(map(canonicalize_name, providers.get(name, [name])))]
    assert "torch" in imported and undeclared == []


def test_the_lower_bounds_are_the_tested_releases():
    for requirement in DECLARED:
        (lowest,) = (Version(each.version) for each in requirement.specifier if each.operator == ">=")
        assert lowest.release[:2] == Version(version(requirement.name)).release[:2], requirement
