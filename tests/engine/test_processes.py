import subprocess
import sys

import psutil
import pytest

from rayresume.executor.ray.processes import ProcessId, end_processes


@pytest.fixture
def child():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        yield psutil.Process(child.pid)
        child.kill()


def test_a_frozen_process_has_exited_on_return(child):
    child.suspend()
    end_processes([ProcessId(child.pid, child.create_time())])
    assert child.status() == psutil.STATUS_ZOMBIE


def test_a_later_process_with_the_same_pid_is_left_alone(child):
    end_processes([ProcessId(child.pid, child.create_time() - 100)])
    assert child.status() != psutil.STATUS_ZOMBIE
