"""Saving, cleaning up, and giving the module back."""

import copy
import logging
import os
import pickle
import random
import shutil
import signal
import sys
import threading
import time
import tracemalloc
from contextlib import suppress
from functools import partial
from types import FunctionType
from unittest import mock

import pytest
import torch
from torch import nn

from rayresume import resumable
from rayresume.errors import StoreError, StoreRefusedError, UsageError
from rayresume.resumable import arena, policy, saver
from rayresume.resumable import records as stored
from rayresume.resumable.snapshot import Snapshot
from rayresume.storage.local_store import LocalStore
from rayresume.storage.remote_store import RemoteStore
from rayresume.storage.store import open_store
from tests.resuming.interrupting import (
    Interrupted,
    assert_same,
    in_a_child,
    interrupt,
    kill,
    on_call,
    records,
    resume,
    run,
    send,
    watching,
)
from tests.resuming.networks import LAST, REST, Residual, network, work


@pytest.mark.parametrize(("number", "every"), [(signal.SIGKILL, 0), (signal.SIGTERM, 300), (signal.SIGHUP, 300)])
def test_a_killed_process_continues(number, every, tmp_path):
    assert resume(network, work, tmp_path, LAST, how=partial(kill, number=number), every=every) == REST


def test_ctrl_c_saves_only_the_uppermost_calls(tmp_path, caplog):
    def script():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            run(network, work, tmp_path, stop_at=LAST, fault=send(signal.SIGINT))

    assert in_a_child(script) == 0
    assert records(tmp_path) == ["0.0", "0.1", "0.2.0.0"]
    with caplog.at_level(logging.INFO, "rayresume"):
        assert run(network, work, tmp_path, keep=True)[1] == REST
    assert "Skipped 2.body.0" in caplog.text and "Skipped 3 calls" in caplog.text
    assert records(tmp_path) == ["0"]
    assert run(network, work, tmp_path)[1] == []
    assert list(tmp_path.iterdir()) == []


def test_the_scripts_own_sigterm_handler_runs_after_the_save(tmp_path):
    seen = []
    handler = lambda *_: seen.append(records(tmp_path))  # noqa: E731
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        output, _ = run(network, work, tmp_path, stop_at=LAST, fault=send(signal.SIGTERM))
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [["0.0", "0.1", "0.2.0.0"]]
    assert_same(output, run(network, work)[0])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("method", ["put", "delete"])
def test_a_signal_in_the_middle_of_a_save(number, method, tmp_path):
    def script():
        real = getattr(LocalStore, method)

        def signalling(self, keys, *args, **kwargs):
            if ".0.0.0." in str(keys) if method == "delete" else keys.endswith("-0.0.0.safetensors"):
                os.kill(os.getpid(), number)
            real(self, keys, *args, **kwargs)

        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        setattr(LocalStore, method, signalling)
        run(network, work, tmp_path, every=0)

    assert in_a_child(script) == -number
    output, started = run(network, work, tmp_path)
    assert_same(output, run(network, work)[0])
    assert not [name for name in started if name.startswith("0.body.")]
    assert list(tmp_path.iterdir()) == []


def test_it_saves_at_most_every_so_often(tmp_path, monkeypatch):
    now = [0.0]
    seen = []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    model = nn.Sequential(*[nn.Identity() for _ in range(8)])

    def tick():
        now[0] += 100
        seen.append(len(records(tmp_path)))

    for layer in model:
        on_call(layer, tick)
    run(lambda: model, work, tmp_path)
    assert seen == [0, 0, 0, 3, 3, 3, 6, 6]


def test_unsaved_records_do_not_pile_up_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "MOST_UNSAVED_BYTES", 0)
    assert resume(network, work, tmp_path, LAST, how=kill) == REST


def test_a_record_does_not_keep_the_description_of_its_call(tmp_path):
    model = nn.Identity()
    model.vocabulary = {f"word {number}": number for number in range(5_000)}
    with resumable(model, tmp_path), torch.no_grad():
        tracemalloc.start()
        for number in range(20):
            model(number)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 20 * 5_000 * 8 / 2


def test_a_layer_that_was_slow_is_watched_though_its_like_are_quick(tmp_path, monkeypatch):
    """As when the first layers are in memory and the rest on a disk."""
    now = [0.0]

    def build():
        model = nn.Sequential(*[Residual() for _ in range(9)]).eval()
        on_call(model[7], lambda: now.append(now[-1] + 5))
        return model

    monkeypatch.setattr(time, "monotonic", lambda: now[-1])
    for name in ("SHARE_OF_TIME", "SMALL_CALLS"):
        monkeypatch.setattr(policy, name, 0)
    interrupt(build, lambda model: [work(model), work(model, 2.0)], tmp_path, stop_at=("8", 1))
    assert "0.7" in records(tmp_path)


def test_a_large_cheap_output_is_not_worth_saving(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "WRITE_BYTES_PER_SECOND", 0)  # However slow the machine.
    run(lambda: nn.Sequential(nn.Tanh(), nn.Upsample(size=2048)), work, tmp_path, every=0, keep=True)
    assert records(tmp_path) == ["0.0"]


def test_with_no_time_to_spare_only_layers_are_watched(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "SHARE_OF_TIME", 0)
    monkeypatch.setattr(policy, "SMALL_CALLS", 0)
    monkeypatch.setattr(policy, "SLOW_PASS_SECONDS", 0)
    interrupt(lambda: nn.Sequential(*[Residual() for _ in range(9)]), work, tmp_path, stop_at=LAST)
    assert records(tmp_path) == ["0.0", "0.1"]


def test_quick_passes_are_watched_ever_more_coarsely(tmp_path, monkeypatch):
    def saved_in_pass(number):
        def passes(model):
            return [work(model, value) for value in range(1, number + 1)]

        interrupt(build, passes, tmp_path / str(number), stop_at=("2.body.1", number - 1))
        return [address for address in records(tmp_path / str(number)) if "." in address]

    def build():
        return nn.Sequential(*[Residual() for _ in range(9)])  # A pass has 9 layers, and 36 calls inside them.

    for name, value in {
        "SHARE_OF_TIME": 0,
        "SMALL_CALLS": 90,
        "SLOW_CALL_SECONDS": 600,
        "SLOW_PASS_SECONDS": 600,
    }.items():
        monkeypatch.setattr(policy, name, value)
    assert [saved_in_pass(number) for number in (1, 6, 8)] == [["0.0", "0.1", "0.2.0.0"], ["0.0", "0.1"], []]


def test_quick_layers_are_not_looked_into_until_the_pass_is_slow(tmp_path, monkeypatch):
    def build():
        return nn.Sequential(*[Residual() for _ in range(9)])

    def insides_seen(slow_pass_seconds):
        monkeypatch.setattr(policy, "SLOW_PASS_SECONDS", slow_pass_seconds)
        with mock.patch.object(
            policy.RecordingPolicy, "ran", autospec=True, side_effect=policy.RecordingPolicy.ran
        ) as ran:
            run(build, work, tmp_path)
        return sum(isinstance(call.args[1], nn.Conv2d) for call in ran.call_args_list)

    for name, value in {"SHARE_OF_TIME": 0, "SMALL_CALLS": 0, "SLOW_CALL_SECONDS": 600}.items():
        monkeypatch.setattr(policy, name, value)
    assert (insides_seen(0), insides_seen(600)) == (9, 1)
    started = resume(build, work, tmp_path, ("5.body.1", 0))
    assert "0" not in started and "5.body.0" in started


def test_watching_a_call_is_paid_for_before_the_calls_inside_it(tmp_path, monkeypatch):
    """Otherwise each level of a large model could spend the same share of the time."""
    now = [0.0]
    before = Snapshot.of_arguments

    def costly(*args, **kwargs):
        now[0] += 1
        return before(*args, **kwargs)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(policy, "SMALL_CALLS", 0)
    monkeypatch.setattr(policy, "SHARE_OF_TIME", 0.5)
    monkeypatch.setattr(policy, "LARGE_SHARE_OF_MODULES", 1)
    with mock.patch.object(Snapshot, "of_arguments", side_effect=costly) as watched:
        run(lambda: nn.Sequential(Residual()), work, tmp_path)
    assert [type(call.args[1].module) for call in watched.call_args_list] == [nn.Sequential, Residual]


def test_any_damage_to_a_record_costs_only_its_call(tmp_path, caplog):
    expected, _ = run(network, work)
    interrupt(network, work, tmp_path / "sound", stop_at=LAST)
    (path,) = (tmp_path / "sound").glob("calls/*-0.0.safetensors")
    data = path.read_bytes()
    flips = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in [*range(0, len(data), 61), len(data) - 1]]
    later = data.replace(b'"version":"2"', b'"version":"9"')
    for damaged in [
        b"",
        data[:5],
        data[:-1],
        later,
        path.with_name(path.name.replace("0.0.", "0.1.")).read_bytes(),
        *flips,
    ]:
        caplog.clear()
        shutil.copytree(tmp_path / "sound", tmp_path / "damaged", dirs_exist_ok=True)
        (tmp_path / "damaged/calls" / path.name).write_bytes(damaged)
        actual, started = run(network, work, tmp_path / "damaged")
        assert_same(actual, expected)
        assert "0" in started and "1" not in started and "Running 0 again" in caplog.text


def test_on_s3(minio):
    url = minio.url()
    assert (
        resume(
            network, work, url, LAST, how=partial(kill, number=signal.SIGTERM), storage_options=minio.storage_options
        )
        == REST
    )
    assert open_store(url, minio.storage_options).list() == {}


def test_a_store_that_goes_away(tmp_path, monkeypatch, caplog):
    def fail(*_, **__):
        raise StoreError("The disk is full.")

    def break_writes():
        patch.setattr(LocalStore, "put", fail)

    monkeypatch.setattr(stored, "RETRY_SECONDS", 0)
    with monkeypatch.context() as patch:
        output, _ = run(network, work, tmp_path, stop_at=LAST, fault=break_writes, every=0, keep=True)
    assert_same(output, run(network, work)[0])
    assert "The disk is full" in caplog.text
    with monkeypatch.context() as patch, pytest.raises(StoreError):  # Unreadable is not the same as absent.
        patch.setattr(LocalStore, "get", fail)
        run(network, work, tmp_path)
    assert run(network, work, tmp_path)[1] == REST


def test_small_records_go_to_a_remote_store_together_and_only_those_that_failed_go_again(tmp_path, monkeypatch):
    def put(store, key, data):
        keys.extend([key] * key.endswith(".safetensors"))
        if 0 < len(keys) <= 3 and together.wait() == 0:
            raise StoreRefusedError("Not now.")
        real_put(store, key, data)

    keys = []
    together = threading.Barrier(3, timeout=60)
    real_put = RemoteStore.put
    url = f"memory://{tmp_path.name}"
    monkeypatch.setattr(RemoteStore, "put", put)
    model = network()
    with resumable(model, url, keep=True), torch.no_grad():
        for value in (1, 2, 3):
            work(model, value)
        with pytest.raises(TypeError):
            model()  # An exception saves.
        assert len(open_store(url).list()) == 2
    assert len(open_store(url).list()) == 3 and len(keys) == 4


@pytest.mark.parametrize(("store", "size"), [(LocalStore, 1), (RemoteStore, 3 * 2**20)])
def test_records_for_a_folder_and_large_ones_are_written_in_turn(store, size, tmp_path, monkeypatch):
    writers = []
    real_put = store.put

    def put(self, key, data):
        writers.extend([threading.current_thread()] * key.endswith(".safetensors"))
        real_put(self, key, data)

    monkeypatch.setattr(store, "put", put)
    url = tmp_path if store is LocalStore else f"memory://{tmp_path.name}"
    model = nn.ReLU()
    with resumable(model, url, keep=True), torch.no_grad():
        for value in range(3):
            model(torch.full([size], value, dtype=torch.int8))
    assert writers == [threading.current_thread()] * 3


def test_a_part_that_is_compiled_while_unwatched_stays_compiled(tmp_path, monkeypatch):
    for name, value in {"SHARE_OF_TIME": 0, "SMALL_CALLS": 0, "SLOW_CALL_SECONDS": 600}.items():
        monkeypatch.setattr(policy, name, value)
    monkeypatch.setattr(torch, "compile", partial)  # The real one takes seconds.
    model = nn.Sequential(*[Residual() for _ in range(9)])
    for layer in model:
        on_call(layer, layer.body.compile)
    run(lambda: model, work, tmp_path)
    assert all(type(layer.body._compiled_call_impl) is partial for layer in model)


def test_copies_in_an_arena_stay_whole(monkeypatch):
    monkeypatch.setattr(arena, "CHUNK_BYTES", 64)
    generator = random.Random(0)
    copier = arena.CopyArena()
    originals = [generator.randbytes(generator.randrange(24)) for _ in range(200)]
    copies = [copier.copy(memoryview(each)) for each in originals]
    assert list(map(bytes, copies)) == originals
    assert len({id(each.obj) for each in copies if 0 < len(each) <= 16}) < 30


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    (tmp_path / "calls").mkdir()
    for name in ("notes.txt", "calls/model.safetensors"):
        (tmp_path / name).touch()
    resume(network, work, tmp_path, LAST)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["calls", "model.safetensors", "notes.txt"]


def test_the_module_is_given_back_exactly(tmp_path):
    model = network()
    model[0].forward = model[0].forward
    before = [dict(vars(module)) for module in model.modules()], signal.getsignal(signal.SIGTERM)
    for options in ({"stop_at": LAST}, {}):
        (interrupt if options else run)(lambda: model, work, tmp_path, **options)
        assert ([dict(vars(module)) for module in model.modules()], signal.getsignal(signal.SIGTERM)) == before
    assert work(model).requires_grad


def test_copies_made_inside_the_block_are_free_of_it(tmp_path):
    model = network()
    with resumable(model, tmp_path):
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        assert all(work(each).requires_grad for each in copies)


@pytest.mark.slow
def test_a_compiled_part_is_one_call(tmp_path):
    def build():
        model = network()
        model[0].compile(backend="eager")
        model[1] = torch.compile(model[1], backend="eager")
        return model

    assert resume(build, work, tmp_path, LAST) == REST


def test_a_retry_inside_the_block_continues_too(tmp_path):
    def retrying(model):
        with watching(model, LAST), pytest.raises(Interrupted):
            work(model)
        with watching(model) as started:
            return work(model), started

    assert_same(run(network, retrying, tmp_path)[0], (run(network, work)[0], REST))
    assert list(tmp_path.iterdir()) == []


def test_catching_the_interruption_inside_the_block_keeps_the_records(tmp_path):
    def catching(model):
        with suppress(Interrupted):
            work(model)

    run(network, catching, tmp_path, stop_at=LAST)
    assert run(network, work, tmp_path)[1] == REST


STOCK = {
    "lstm": lambda: nn.LSTM(4, 4, 2, dropout=0.5),
    "encoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval(),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()),
    "parametrized": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("name", STOCK)
def test_stock_modules(name, tmp_path):
    def twice(model):
        outputs = [model[0](torch.randn(2, 4, 4)) for _ in range(2)]
        return model[1](outputs), model.state_dict()

    started = resume(lambda: nn.ModuleList([STOCK[name](), nn.Identity()]), twice, tmp_path, ("1", 0))
    assert started.count("0") == (name == "lazy")  # Its first call makes its weights.


def test_tensors_with_no_memory_of_their_own(tmp_path):
    def mapped(model):
        freed = model[0](torch.ones(2**19))
        freed.untyped_storage().resize_(0)
        return model[1](torch.vmap(model[0])(torch.ones(2, 3)))

    assert resume(lambda: nn.ModuleList([nn.Tanh(), nn.Identity()]), mapped, tmp_path, ("1", 0))[-2:] == ["0", "1"]


def test_blocks_nest_for_different_modules(tmp_path):
    def script(model):
        with resumable(model.a, tmp_path), resumable(model.b, tmp_path):
            return work(model.a), work(model.b)

    def build():
        return nn.ModuleDict({"a": network(), "b": network()})

    interrupt(build, script, stop_at=("b.3", 0))
    assert run(build, script)[1] == ["b", "b.3"]


def test_refusals(tmp_path):
    model = network()
    with pytest.raises(UsageError, match="no_grad"), resumable(model, tmp_path):
        work(model)
    with resumable(model, tmp_path), pytest.raises(UsageError, match="already"), resumable(model[0], tmp_path):
        pass
    for arguments in [{"every": -1}, {"every": "5m"}, {"every": float("nan")}, {"module": len}, {"directory": None}]:
        with pytest.raises(UsageError), resumable(**{"module": model, "directory": tmp_path} | arguments):
            pass
    (tmp_path / "file").touch()
    with pytest.raises(StoreRefusedError), resumable(model, tmp_path / "file"):
        pass


def test_progress(tmp_path, capsys):
    resume(network, work, tmp_path, LAST, progress=True)
    out, err = capsys.readouterr()
    assert out == "" and "2/4 layers, 0 skipped" in err and "4/4 layers, 2 skipped" in err


@pytest.mark.parametrize("first", ["import rayresume.resumable", "from rayresume.resumable import code"])
def test_the_public_name_is_the_function_whatever_is_imported_first(first):
    def script():
        for name in [name for name in sys.modules if name.partition(".")[0] == "rayresume"]:
            del sys.modules[name]
        exec(first)
        assert isinstance(__import__("rayresume").resumable, FunctionType)

    assert in_a_child(script) == 0
