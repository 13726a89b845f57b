"""Tiny random models with the markers of real ones, and a way to have them write a given text."""

from transformers import AutoTokenizer

from tests.pipelines import talking_model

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


def chat_model(folder, template=THINKING, marks=THINK_MARKS, special=()):
    """It has more logits than its tokenizer has tokens, as most models do."""
    talking_model(folder, vocab_size=272, eos_token_id=EOS, max_position_embeddings=1024)
    return add_marks(folder, template, marks, special)


def writing(tokenizer, text, ends=True):
    """Options under which any model prefers `text`, or these tokens, wherever a grammar lets it."""
    tokens = (tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text) + [EOS] * ends
    biases = [[tokens[: end + 1], 100.0 * (end + 1)] for end in range(len(tokens))]
    return {"sequence_bias": biases, "temperature": 0, "max_new_tokens": len(tokens)}
