import json
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from rayresume.core.detokenizer import Detokenizer
from rayresume.errors import ModelError, UsageError
from rayresume.inputs.tokenizer import load_tokenizer
from rayresume.model.loader.source import open_source
from tests.checkpoints import save
from tests.small_tokenizer import save_sentencepiece

TEXT = "Well , it's <b>\n  naïve 🦙 ."
CHAT = [{"role": "user", "content": "a b"}]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ raise_exception('No system role here') if m.role == 'system' else m.content }}"
    "{% endfor %}{{ 'b' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(open_source("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("llama"), {})
    return load_tokenizer(open_source(save_sentencepiece(folder, chat_template=TEMPLATE)))


@pytest.fixture(scope="module")
def byt5(tmp_path_factory):
    """Written in Python, with no vocabulary file."""
    folder = save(tmp_path_factory.mktemp("byt5"), {}, model_type="t5")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ByT5Tokenizer"}))
    return load_tokenizer(open_source(folder))


@pytest.fixture(params=["smol", "llama", "byt5"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def test_encoding_and_decoding_match_transformers(tokenizer):
    stock = tokenizer.transformers
    rng = random.Random(0)
    assert tokenizer.encode(TEXT) == stock(TEXT).input_ids
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    for _ in range(50):
        ids = [*rng.choices(range(len(stock)), k=8), stock.eos_token_id]
        expected = stock.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert tokenizer.decode(ids) == tokenizer.decode([len(stock), *ids, len(stock) + 99]) == expected


def test_chat_matches_transformers(smol):
    stock = AutoTokenizer.from_pretrained(smol.transformers.name_or_path)
    assert smol.encode(CHAT) == stock.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
    assert smol.encode([{"role": "user", "content": [{"type": "text", "text": "a b"}]}]) == smol.encode(CHAT)


def test_chat_gets_one_bos(llama):
    bos = llama.transformers.bos_token_id
    assert llama.encode("a b").count(bos) == llama.encode(CHAT).count(bos) == 1
    assert llama.decode(llama.encode(CHAT)) == "a bb"


def test_pieces_add_up_to_the_text(smol, llama):
    assert b"".join(map(smol.piece_bytes, smol.encode(TEXT))) == TEXT.encode()
    assert [llama.piece(id) for id in llama.encode("a bé")] == ["<s>", " a", " b", "\\xc3", "\\xa9"]
    assert smol.piece(10**6) == ""


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "at least one message"),
        (CHAT[0], "must be a list"),
        ([*CHAT, "hello"], r"messages\[1\] must have a role"),
        ([{"content": "a"}], "must have a role"),
        ([{"role": "user"}], r"messages\[0\].content must be a string"),
        ([{"role": "user", "content": 7}], "must be a string"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "Only text"),
        ([{"role": "system", "content": "a"}], "refused the messages: No system role here"),
        ("a\ud83d", r"lone surrogate U\+D83D"),
        ([{"role": "user", "content": "\udc00"}], "lone surrogate"),
    ],
)
def test_bad_prompts(llama, prompt, message):
    with pytest.raises(UsageError, match=message):
        llama.encode(prompt)


def test_messages_need_a_template(byt5):
    with pytest.raises(UsageError, match="no chat template"):
        byt5.encode(CHAT)


def test_threads_agree(tokenizer):
    texts = [TEXT * count for count in range(1, 40)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: tokenizer.decode(tokenizer.encode(text)), texts)) == texts


def test_no_tokenizer_is_invented_and_a_damaged_one_is_named(tmp_path):
    assert load_tokenizer(open_source(save(tmp_path, {}, model_type="gpt2"))) is None
    (tmp_path / "tokenizer_config.json").write_text("{}")
    assert load_tokenizer(open_source(tmp_path)) is None
    (tmp_path / "tokenizer.json").write_text('{"version"')
    with pytest.raises(ModelError, match=f"tokenizer of {tmp_path} can't be loaded"):
        load_tokenizer(open_source(tmp_path))


def test_the_special_tokens_are_those_that_decoding_leaves_out(tokenizer):
    stock = tokenizer.transformers
    assert tokenizer.special_tokens[stock.eos_token_id] == stock.eos_token
    assert tokenizer.special_tokens.keys() >= set(stock.all_special_ids)
    assert tokenizer.decode(list(tokenizer.special_tokens)) == ""


@pytest.mark.parametrize("prompt", ["red", "red ", " ", "a 中", "🦙" * 40, "a\ufffd", "red</s>", "</s>", "a\n"])
@pytest.mark.parametrize("new", [" fox runs", "中 a", "  b"])
def test_new_text_is_what_it_adds_to_the_prompts_text(tokenizer, prompt, new):
    stock = tokenizer.transformers
    ids = tokenizer.encode(prompt)
    start = stock.encode("a", add_special_tokens=False)
    tokens = stock.encode("a" + new, add_special_tokens=False)[len(start) :]
    before = stock.decode(ids, skip_special_tokens=True)
    after = stock.decode(ids + tokens, skip_special_tokens=True)
    text = Detokenizer(tokenizer.decode, (), ids, tokenizer.special_tokens)
    assert text.final_after(tokens) == text.after(tokens).safe == after[len(before) :]


EACH = "{%% for m in messages %%}[{{ m.role }}]%s{%% endfor %%}"
PARTS = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
KNOWN_ROLES = "{% if m.role in ['system', 'user'] %}{{ m.content }}{% endif %}"


def rendered(llama, monkeypatch, body, roles):
    monkeypatch.setattr(llama.transformers, "chat_template", EACH % body)
    return llama.decode(llama.encode([{"role": role, "content": "a b"} for role in roles]))


@pytest.mark.parametrize(
    "body",
    [
        PARTS,
        "{{ m.content[0].text }}",
        "{{ m.content[0].text + '' }}",
        "{% if m.role == 'system' %}{{ m.content }}{% else %}" + PARTS + "{% endif %}",
    ],
)
def test_a_template_that_reads_only_parts_gets_parts(llama, monkeypatch, body):
    assert rendered(llama, monkeypatch, body, ["system", "user"]) == "[system]a b[user]a b"


@pytest.mark.parametrize(
    ("body", "role"),
    [
        (KNOWN_ROLES, "system"),
        ("{{ m.content }}", "system"),
        (KNOWN_ROLES.replace("system", "developer"), "developer"),
    ],
)
def test_developer_is_system_unless_the_template_knows_it(llama, monkeypatch, body, role):
    assert rendered(llama, monkeypatch, body, ["developer", "user"]) == f"[{role}]a b[user]a b"


def test_a_message_that_the_template_would_drop_is_refused(llama, monkeypatch):
    with pytest.raises(UsageError, match=r"leave out messages\[1\], whose role is 'tool'"):
        rendered(llama, monkeypatch, KNOWN_ROLES, ["user", "tool", "user"])


def test_a_refusal_is_not_avoided_by_printing_a_list_of_parts(llama, monkeypatch):
    with pytest.raises(UsageError, match="refused the messages: No b"):
        rendered(llama, monkeypatch, "{{ raise_exception('No b') if 'b' in m.content else m.content }}", ["user"])


def test_a_template_may_cut_reasoning_and_replace_a_tool_calls_text(llama, monkeypatch):
    body = "{{ 'call' if m.tool_calls else m.content.split('</think>')[-1] }}"
    monkeypatch.setattr(llama.transformers, "chat_template", EACH % body)
    chat = [{"role": "assistant", "content": "a</think>"}, {"role": "assistant", "content": "a", "tool_calls": [{}]}]
    assert llama.decode(llama.encode(chat)) == "[assistant][assistant]call"


def test_a_slow_prompt_holds_up_no_other_thread(tokenizer, monkeypatch):
    encode = tokenizer.transformers.encode
    entered = threading.Event()
    release = threading.Event()

    def slow_encode(text, **how):
        if text == "slow":
            entered.set()
            release.wait()
        return encode(text, **how)

    monkeypatch.setattr(tokenizer.transformers, "encode", slow_encode)
    with ThreadPoolExecutor(2) as pool:
        try:
            pool.submit(tokenizer.encode, "slow")
            assert entered.wait(60)
            assert pool.submit(lambda: tokenizer.decode(tokenizer.encode(TEXT))).result(60) == TEXT
        finally:
            release.set()


def test_another_process_decodes_the_same(tokenizer):
    source = open_source(tokenizer.transformers.name_or_path, weights=False)
    decode, spell = pickle.loads(pickle.dumps(tokenizer.portable(source)))
    ids = tokenizer.encode(TEXT)
    assert spell("red fox") == tokenizer.spell("red fox") is not None
    assert decode([*ids, tokenizer.transformers.eos_token_id]) == TEXT
