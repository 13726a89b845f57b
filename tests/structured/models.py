"""Tiny random models with the markers of real ones, and a way to have them write a given text."""

import json

from transformers import AutoTokenizer

from rayresume.core.options import Options
from rayresume.core.request import Output
from rayresume.core.rules import CURRENT_RULES
from rayresume.driver.processing import text_processing
from rayresume.inputs.tokenizer import load_tokenizer
from rayresume.model.loader.source import open_source
from rayresume.outputs.chunks import joined_deltas
from tests.tiny import talking_model

EOS = 256
TURNS = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function.name }} {{ call.function.arguments | tojson }}</tool_call>"
    "{% endfor %}<|stop|>{% endfor %}assistant:"
)
THINKING = TURNS + (
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif opened %}<think>\n{% endif %}"
    "{{ reasoning_effort }}"
)
THINK_MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
HARMONY = "{% for m in messages %}<|start|>{{ m.role }}<|channel|>a<|message|>{{ m.content }}<|end|>{% endfor %}"
HARMONY += "<|start|>assistant"
HARMONY_MARKS = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]
ASK = [{"role": "user", "content": "Hi"}]

CITY = {"city": {"type": "string", "pattern": "^[A-Z][a-z]{2,5}$"}, "days": {"$ref": "#/$defs/Days"}}
DAYS = {"Days": {"type": "integer", "minimum": 1, "maximum": 9}}
WEATHER = {"type": "object", "properties": CITY, "required": ["city", "days"], "$defs": DAYS}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Forecast", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time", "parameters": {"properties": {}, "required": []}}},
]


def add_marks(folder, template, marks=(), special=(), **settings):
    tokenizer = AutoTokenizer.from_pretrained(folder, **settings)
    tokenizer.add_special_tokens({"eos_token": "<|stop|>"})
    tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
    tokenizer.add_tokens(list(marks))
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def marked_tokenizer(model, folder, **how):
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    (folder / "config.json").write_bytes((model / "config.json").read_bytes())
    return load_tokenizer(open_source(add_marks(folder, **how), weights=False))


def chat_model(folder, template=THINKING, marks=THINK_MARKS, special=()):
    """It has more logits than its tokenizer has tokens, as most models do."""
    talking_model(folder, vocab_size=272, eos_token_id=EOS, max_position_embeddings=1024)
    return add_marks(folder, template, marks, special)


def writing(tokenizer, text, ends=True):
    """Options under which any model prefers `text`, or these tokens, wherever a grammar lets it."""
    tokens = tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else list(text)
    if ends:
        tokens.append(EOS)
    biases = [[tokens[: end + 1], 100.0 * (end + 1)] for end in range(len(tokens))]
    return {"sequence_bias": biases, "temperature": 0, "max_new_tokens": len(tokens)}


def parser_of(tokenizer, **options):
    text = text_processing(tokenizer, is_seq2seq=False)
    settled = {"parse_response": True, "eos_token_id": tokenizer.transformers.eos_token_id, "rules": CURRENT_RULES}
    return text["parser"](tokenizer.encode(ASK), Options(**settled | options), text["reasoning"])


def split(tokenizer, written, finish="stop", **options):
    """The output for a text. A stream of its single tokens must add up to the same."""
    parser = parser_of(tokenizer, **options)
    tokens = tokenizer.transformers.encode(written, add_special_tokens=False)
    if finish == "stop":
        tokens.append(tokenizer.transformers.eos_token_id)
    output = parser.finish(Output("", tokens, finish), tokens)

    stream = parser.stream()
    growths = [*(stream.push([token]) for token in tokens), stream.finish([])]
    assert "".join(growth.text for growth in growths) == output.text
    assert "".join(growth.reasoning for growth in growths) == (output.reasoning or "")
    sent = {}
    for growth in growths:
        for piece in growth.calls:
            sent[piece.number] = sent.get(piece.number, "") + piece.arguments
    whole = [call["function"]["arguments"] for call in calls_in(output)]
    assert list(sent.values())[: len(whole)] == whole
    assert not any(map(is_json, list(sent.values())[len(whole) :])), "a broken call must not look whole"
    return output


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def calls_in(output):
    return output.tool_calls or []


def arguments(output):
    return [json.loads(call["function"]["arguments"]) for call in calls_in(output)]


def streamed(pipe, prompt, **options):
    """The result, which its chunks must add up to."""
    (result,) = pipe.generate([prompt], **options)
    chunks = list(pipe.stream([prompt], **options))
    assert result.error is None
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert "".join(chunk.reasoning for chunk in chunks) == (result.reasoning or "")
    assert [chunk.tool_calls for chunk in chunks] == [None] * (len(chunks) - 1) + [result.tool_calls]
    calls = [{"index": index, **call} for index, call in enumerate(calls_in(result))]
    deltas = []
    for chunk in chunks:
        deltas += chunk.tool_call_deltas or []
    joined = joined_deltas(deltas) or []
    assert joined[: len(calls)] == calls
    if result.reasoning:
        assert len([chunk for chunk in chunks if chunk.reasoning]) > 1
    return result
