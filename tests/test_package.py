"""The package as users get it."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.pipelines import stock_tokens

ROOT = Path(__file__).parents[1]


def python(*arguments, **how):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **how)


def test_importing_and_looking_load_neither_torch_nor_ray():
    run = ROOT / "tests/fixtures/format-1/run"
    code = "import sys, rayresume, rayresume.__main__; "
    code += f"rayresume.open_run({str(run)!r}).results(); rayresume.chaos; "
    done = python("-c", code + "print(*{'torch', 'ray', 'transformers'} & set(sys.modules))")
    assert (done.returncode, done.stdout) == (0, "\n"), done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "./no/such/folder"], "no/such/folder"),
        (["--option", "temprature=1"], "Did you mean 'temperature'"),
        (["--top-p", "3"], "top_p=3"),
        (["--stages", "0"], "stages=0"),
        (["--run-dir", "/dev/null/run"], "/dev/null/run"),
    ],
)
def test_bad_input_is_one_line_and_comes_before_torch_or_ray(llama, arguments, message):
    done = python("-X", "importtime", "-m", "rayresume", "generate", "--model", llama, *arguments, "hello")
    imports = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
    (line,) = (line for line in done.stderr.splitlines() if not line.startswith("import time"))
    assert done.returncode == 2 and message in line and not imports & {"torch", "ray"}


@pytest.mark.parametrize("how", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_outside_the_checkout(how, llama, tmp_path):
    pip = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
    wanted = f"git+file://{ROOT}"
    if how == "wheel":
        python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT, check=True)
        (wanted,) = tmp_path.glob("*.whl")
    # A new environment that borrows the dependencies of this one, and not its editable install.
    python("-m", "venv", "--without-pip", tmp_path / "venv", check=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = ["install", "--no-deps", "--no-build-isolation", "--ignore-installed", wanted]
    subprocess.run([tmp_path / "venv/bin/python", *pip, *install], check=True, cwd=tmp_path)

    command = [tmp_path / "venv/bin/rayresume", "generate", "--model", llama, "--stages", "2", "--max-new-tokens", "9"]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([*command, "--no-chat", "hi"], cwd=tmp_path, env=env, capture_output=True, text=True)

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(llama)
    (tokens,) = stock_tokens(llama, [tokenizer.encode("hi")], max_new_tokens=9)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == (tokenizer.decode(tokens) + "\n").splitlines()
    assert (packages / "rayresume/__init__.py").exists()
