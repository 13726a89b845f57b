import os
import signal

import psutil
import pytest
import torch

from rayresume.core.runner import DeviceError, WorkerConfig
from rayresume.errors import ModelError
from rayresume.model.loader.source import open_source
from rayresume.model.verify.chain import Chain, span_of
from rayresume.model.verify.comparison import stock_logits
from rayresume.worker.inspection import describe
from rayresume.worker.loading import load
from tests.chain import free_rendezvous, load_stages, stock_model
from tests.quantized import dequantized_by_stock, fp8_checkpoint, rounded_copy
from tests.speculators import guesses, model_with_mtp
from tests.tiny import tiny_model

TOKENS = list(range(30, 50))
MODELS = {"llama": {"tie_word_embeddings": True}, "mixtral": {}}


def serve(rank, rendezvous, device, folders, with_mtp, pipe):
    """One rank of both stages of each model. In the end rank 1 is killed, and rank 0 goes on."""
    torch.set_num_threads(1)
    group = {"rank": rank, "world_size": 2, "rendezvous": rendezvous, "device": device.format(rank), "dtype": "float32"}
    for folder, quantization in folders:
        config = {"max_sequences": 2, "quantization": quantization, **group}
        stages = Chain(load(open_source(folder), WorkerConfig(layers, **config)) for layers in (range(2), range(2, 4)))
        rows = [stages.logits([span_of(0, TOKENS, *each)]).cpu() for each in [(0, 9), (9, 10), (10, 20)]]
        pipe.send((torch.cat(rows).numpy(), [stage.info for stage in stages]))
    drafting = Chain([load(open_source(with_mtp), WorkerConfig(range(4), max_sequences=2, speculator="mtp", **group))])
    drafting[0].drafter.policy.choose = lambda *_: next(depths)
    depths = iter([1] * 5 + [rank])  # in the end their clocks disagree
    pipe.send(guesses(drafting))
    pipe.send((stages[0].agree(True), stages[0].agree(rank == 0)))
    pipe.recv()
    try:
        stages.run([span_of(1, TOKENS, 0, 5)])
    except DeviceError as error:
        pipe.send(error)


def receive(pipe):
    assert pipe.poll(300)
    return pipe.recv()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:{}", marks=pytest.mark.gpu)])
def test_two_ranks_hold_half_each_and_notice_a_death(tmp_path, device):
    if device != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    plain = [tiny_model(tmp_path / name, name, **overrides) for name, overrides in MODELS.items()]
    # Each with the weights that stock transformers is to run. Groups of 32 round alike in a shard and in the whole.
    folders = {(folder, None): folder for folder in plain}
    folders[plain[1], "int4"] = rounded_copy(plain[1], "int4", tmp_path / "rounded")
    published = fp8_checkpoint(tmp_path / "fp8", "mixtral")
    folders[published, None] = dequantized_by_stock(published, tmp_path / "dequantized")
    with_mtp = model_with_mtp(tmp_path / "mtp", "glm4_moe")
    context, rendezvous = torch.multiprocessing.get_context("spawn"), free_rendezvous()
    pipes, ends = zip(context.Pipe(), context.Pipe(), strict=True)
    ranks = [
        context.Process(target=serve, args=(rank, rendezvous, device, [*folders], with_mtp, ends[rank]))
        for rank in range(2)
    ]
    try:
        for rank, end in zip(ranks, ends, strict=True):
            rank.start()
            end.close()
        for (folder, quantization), reference in folders.items():
            expected = stock_logits(stock_model(reference), TOKENS)
            whole = [stage.info.weight_bytes for stage in load_stages(folder, [2], quantization=quantization)]
            for got, info in map(receive, pipes):
                torch.testing.assert_close(torch.from_numpy(got), expected, atol=2e-4, rtol=0)
                padding = 0.05 if folder == reference else 0.45  # of rows so short as these, to 16 bytes
                assert [each.weight_bytes * 2 for each in info] == pytest.approx(whole, rel=padding)
                assert not any(each.exact for each in info)
        expected = guesses(load_stages(with_mtp, speculator="mtp"))
        assert list(map(receive, pipes)) == [[*expected[:-1], []]] * 2
        assert list(map(receive, pipes)) == [(True, False)] * 2
        sockets = [each for rank in ranks for each in psutil.Process(rank.pid).net_connections()]
        assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"} and sockets

        if device == "cpu":  # NCCL's watchdog ends the survivor instead
            os.kill(ranks[1].pid, signal.SIGKILL)
            ranks[1].join()
            pipes[0].send("go on")
            assert isinstance(receive(pipes[0]), DeviceError)
    finally:
        for rank in filter(lambda rank: rank.pid, ranks):
            rank.kill()
            rank.join()


@pytest.mark.parametrize(
    ("model_type", "ranks", "reason"),
    [("gpt2", 2, "no tensor-parallel plan"), ("llama", 3, "num_attention_heads"), ("llama", 4, "num_key_value_heads")],
)
def test_what_cannot_be_divided_is_refused_from_the_config(tmp_path, model_type, ranks, reason):
    with pytest.raises(ModelError, match=reason):
        describe(open_source(tiny_model(tmp_path, model_type), weights=False), ranks)
