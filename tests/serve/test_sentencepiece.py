"""A served model's text, under a tokenizer that adds a BOS and drops the space that starts a text."""

import pytest

from tests import instant
from tests.serve.local import Local
from tests.small_tokenizer import save_sentencepiece
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its model continues `red` with `fox`, `runs`, a special token, and `red` again."""
    folder = save_sentencepiece(tiny_model(tmp_path_factory.mktemp("model"), "llama", vocab_size=320))
    with Local(folder, options={"max_new_tokens": 4}) as local, pytest.MonkeyPatch.context() as patch:
        ids = local.manager.driver.tokenizer.transformers.convert_tokens_to_ids(["▁red", "▁fox", "▁runs", "<|end|>"])
        patch.setattr(instant, "follow", dict(zip(ids, ids[1:] + ids[:1], strict=True)).get)
        yield local


@pytest.mark.parametrize(
    ("fields", "text", "tokens"),
    [
        ({}, " fox runs red", 4),
        ({"stop": " fox"}, "", 1),
        ({"stop": "<|end|>"}, " fox runs", 3),
        ({"stop": "runs<|end|>"}, " fox ", 3),
    ],
)
def test_the_text_continues_the_prompt(server, fields, text, tokens):
    body = {"model": "tiny", "prompt": "red", **fields}
    whole = server.openai.completions.create(**body)
    assert (whole.choices[0].text, whole.usage.completion_tokens) == (text, tokens)
    assert "".join(chunk.choices[0].text for chunk in server.openai.completions.create(**body, stream=True)) == text
    assert server.openai.completions.create(**body, echo=True).choices[0].text == "red" + text
