"""What must work on a bare GPU machine, which has no Ray and no network."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rayresume.kernels.cpu import checks
from rayresume.worker import doctor
from tests.commands import rayresume


@pytest.fixture
def without_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ModuleNotFoundError('No module named ray', name='ray')")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    how = {"env": env, "cwd": Path(__file__).parents[2], "capture_output": True, "text": True}
    return lambda *arguments: subprocess.run([sys.executable, "-m", *arguments], **how)


def test_the_doctor_needs_no_ray(without_ray):
    done = without_ray("rayresume", "doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (0, True), done.stderr
    assert {"fusion", "logits", "batch invariance"} < {check["name"] for check in report["devices"][0]["checks"]}


def test_the_gpu_tests_are_collected_without_ray(without_ray):
    done = without_ray("pytest", "-m", "gpu", "--collect-only", "-q", "-p", "no:cacheprovider")
    assert done.returncode == 0 and "test_devices.py" in done.stdout and "gpu/test_stages.py" in done.stdout, (
        done.stdout
    )


def test_the_doctor_says_what_is_used_and_why(monkeypatch):
    monkeypatch.setattr(doctor.torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(checks, "obstacle", lambda: "this CPU is too old")
    outcome = rayresume("doctor")
    assert outcome.code == 1 and "FAILED  kernels: plain torch, because this CPU is too old" in outcome.out
    assert "FAILED  batch invariance" in outcome.out and "ok      logits" in outcome.out
