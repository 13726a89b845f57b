"""RemoteModel on a client in this process. test_decoding.py runs it on real stages."""

import copy
import itertools

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from rayresume.entrypoints.hf_model import RemoteModel
from rayresume.errors import StageError, UsageError
from tests.decoding import random_model
from tests.tiny import tiny_config

BATCH = {
    "input_ids": torch.tensor([[0, 0, 5, 6, 5, 6], [7, 8, 9, 7, 8, 3]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6]),
}
ONE = {name: value[1:] for name, value in BATCH.items()}


class LocalSession:
    def __init__(self, model):
        self.model, self.live, self.handles = model, {}, itertools.count()
        self.computed, self.calls_left = 0, 10**9

    @torch.inference_mode()
    def forward(self, rows):
        self.calls_left -= 1
        if self.calls_left < 0:
            raise StageError("gone")
        answers = []
        for tokens, parent, keep in rows:
            cached = [] if parent is None else self.live[parent]
            common = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(tokens, cached, strict=False))))
            self.computed += max(keep, len(tokens) - common)
            self.live[handle := next(self.handles)] = tokens
            answers.append((handle, self.model(torch.tensor([tokens])).logits[0, -keep:].numpy()))
        return answers

    def release(self, handles):
        for handle in handles:
            del self.live[handle]


@pytest.fixture(scope="module")
def stock():
    # Its positions are absolute, so a mistake about padding shows.
    model = random_model("gpt2", vocab_size=32, n_layer=1, architectures=["GPT2LMHeadModel"], bos_token_id=1)
    model.generation_config.update(pad_token_id=0, max_new_tokens=8)
    return model


@pytest.fixture
def remote(stock):
    model = RemoteModel(stock.config, stock.generation_config.to_diff_dict(), LocalSession(stock))
    yield model
    assert not model.client.live


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (BATCH, {}),
        (BATCH, {"use_cache": False}),
        (BATCH, {"prefill_chunk_size": 4, "repetition_penalty": 1.5}),
        (BATCH, {"do_sample": True, "typical_p": 0.9, "num_return_sequences": 2}),
        (BATCH, {"num_beams": 3, "num_return_sequences": 2, "eos_token_id": 4}),
        (ONE, {"prompt_lookup_num_tokens": 3}),
        (ONE, {"guidance_scale": 2.0}),
    ],
)
def test_generate_matches_the_stock_model(stock, remote, inputs, options):
    outputs = []
    for model in (stock, remote):
        torch.manual_seed(0)
        outputs.append(model.generate(**inputs, **options).tolist())
    assert outputs[0] == outputs[1]


def test_each_position_runs_once_and_beams_share_their_prompt(remote):
    remote.generate(**BATCH, num_beams=3)
    assert remote.client.computed == 4 + 6 + 7 * 6


def test_it_can_have_an_assistant_or_be_one(stock, remote):
    other = random_model("gpt2", seed=1, vocab_size=32, n_layer=1)
    assert remote.generate(**ONE, assistant_model=other).equal(stock.generate(**ONE))
    assert other.generate(**ONE, assistant_model=remote, max_new_tokens=6).equal(
        other.generate(**ONE, max_new_tokens=6)
    )


def test_a_plain_forward_gives_logits_and_a_loss(stock, remote):
    ids = torch.tensor([[5, 6, 7, 0], [8, 9, 3, 4]])
    inputs = {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}
    ours, theirs = remote(**inputs), stock(**inputs)
    torch.testing.assert_close(ours.logits[ids != 0], theirs.logits[ids != 0])
    torch.testing.assert_close(ours.loss, theirs.loss)
    torch.testing.assert_close(remote(ids[1:], logits_to_keep=torch.tensor([0, 2])).logits, theirs.logits[1:, [0, 2]])


def test_a_cache_can_be_copied_and_continued(stock, remote):
    cache = remote(ONE["input_ids"][:, :4]).cache
    copied = copy.deepcopy(cache)
    del cache
    assert remote.generate(**ONE, cache=copied).equal(stock.generate(**ONE))
    assert remote.client.computed == 6 + 7
    assert len(remote.client.live) == 1
    del copied


def test_an_error_frees_the_caches_while_its_traceback_lives(remote):
    remote.client.calls_left = 3
    with pytest.raises(StageError) as caught:
        remote.generate(**BATCH, num_beams=2)
    assert caught.tb and remote.client.computed and not remote.client.live


def test_pipelines_and_streamers(stock, remote, monkeypatch):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(32)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")
    complaints = []
    monkeypatch.setattr(transformers.pipelines.base.logger, "error", complaints.append)
    ours, theirs = (
        transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")(
            ["w5 w6", "w7 w8 w9"], batch_size=2, do_sample=False, max_new_tokens=5
        )
        for model in (remote, stock)
    )
    assert ours == theirs and not complaints

    streamer = transformers.TextIteratorStreamer(tokenizer, timeout=5)
    remote.generate(**ONE, streamer=streamer)
    assert "".join(streamer) == tokenizer.decode(stock.generate(**ONE)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"inputs_embeds": torch.zeros(1, 6, 64)}, "inputs_embeds"),
        ({"position_ids": torch.arange(1, 7)[None]}, "position_ids"),
        ({"attention_mask": torch.ones(1, 5)}, "attention_mask"),
        ({"attention_mask": torch.zeros(1, 6)}, "hides every token"),
        ({"input_ids": torch.tensor([1, 2])}, "input_ids"),
        ({"cache": transformers.DynamicCache()}, "DynamicCache"),
    ],
)
def test_what_cannot_reach_the_stages_is_refused(remote, arguments, message):
    with pytest.raises(UsageError, match=message):
        remote(**ONE | arguments)


def test_an_encoder_decoder_is_refused():
    with pytest.raises(UsageError, match="decoder-only"):
        RemoteModel(tiny_config("t5"), {}, None)
