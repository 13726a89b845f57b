"""A chat that is encoded piece by piece has the tokens that transformers gives the whole."""

import random
from unittest import mock

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, CodeLlamaTokenizer, PreTrainedTokenizerFast

from rayresume.core.options import Options
from rayresume.inputs import tokenizer
from rayresume.inputs.chat import repeats
from tests.tiny import talking_model

MARKS = [
    AddedToken("<a>", special=True, normalized=False),
    AddedToken("<b>", special=True, normalized=False, lstrip=True, rstrip=True),
    AddedToken("<c>", special=True, normalized=False),
    AddedToken("<c>x", special=True, normalized=False),
    AddedToken("<d>", special=True, normalized=False, single_word=True),
    AddedToken("<e>", special=True, normalized=True),
    AddedToken("x<", normalized=False),
]
PARTS = [*(mark.content for mark in MARKS), "<a>", "<b>", " ", " ", "\n", "x", "sea", "Salt", "é"]
SPLITTERS = {
    "bytes": pre_tokenizers.ByteLevel(add_prefix_space=True),
    "first": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
    "always": pre_tokenizers.Metaspace(prepend_scheme="always"),
}


@pytest.mark.parametrize("splitter", SPLITTERS)
def test_any_text_has_the_tokens_of_the_whole(splitter, monkeypatch):
    monkeypatch.setattr(repeats, "KEPT_LENGTHS", range(3, 20))
    rng = random.Random(0)
    texts = ["".join(rng.choices(PARTS, k=rng.randint(1, 30))) for _ in range(1000)]
    backend = Tokenizer(models.BPE())
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), SPLITTERS[splitter]
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=60, show_progress=False))
    backend.add_tokens(MARKS)
    stock = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="".join(PARTS))
    encoder = repeats.RepeatEncoder(stock)
    assert [encoder.encode(text, None) for text in texts] == stock(texts, add_special_tokens=False).input_ids
    assert encoder._kept_ids.cache_info().misses > 100


def test_a_tokenizer_that_rearranges_its_text_gets_it_whole():
    pieces = ["<unk>", "<s>", "</s>", "▁", *"abc."]
    stock = CodeLlamaTokenizer(vocab={piece: id for id, piece in enumerate(pieces)}, merges=[])
    stock.chat_template = "<s>{{ messages }}</s>"
    text = f"<s>{'a cab. ' * 200}</s><s>a <FILL_ME> b</s>"
    assert repeats.RepeatEncoder(stock).encode(text, None) == stock.encode(text, add_special_tokens=False)


def test_an_instruction_is_encoded_once_for_each_salt(tmp_path):
    stock = AutoTokenizer.from_pretrained(talking_model(tmp_path))
    stock.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    stock.chat_template = "{% for m in messages %}<turn>{{ m.content }}{% endfor %}<turn>"
    ours = tokenizer.Tokenizer(stock)
    instruction = {"role": "system", "content": "Be brief. " * 200}
    chats = [[instruction, {"role": "user", "content": f"Row {row}"}] for row in range(4)]
    expected = [stock.apply_chat_template(chat)["input_ids"] for chat in chats]
    with mock.patch.object(stock, "encode", wraps=stock.encode) as encode:
        got = [ours.encode(chat, options=Options(cache_salt=salt)) for chat, salt in zip(chats, "aaab", strict=True)]
    assert got == expected
    assert sum(instruction["content"] in call.args[0] for call in encode.call_args_list) == 2
