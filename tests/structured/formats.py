"""A small chat template for each format of tool calls, with the special tokens that models of that format have."""

from rayresume.inputs.chat.response_formats import DSML, deepseek_mark
from tests.structured.models import HARMONY_MARKS

CALLS_BEGIN, CALL_BEGIN, SEP, CALL_END, CALLS_END = map(
    deepseek_mark, ("tool calls begin", "tool call begin", "tool sep", "tool call end", "tool calls end")
)
DEEPSEEK_MARKS = [CALLS_BEGIN, CALL_BEGIN, SEP, CALL_END, CALLS_END]
NAME = "{{ f.name }}"
JSON = "{{ f.arguments | tojson }}"
BARE = "{{ value if value is string else value | tojson }}"
PYTHON = "{{ value | tojson if value is mapping or (value is sequence and value is not string) else value | string }}"
GEMMA_VALUE = (
    '{% macro show(value) %}{% if value is string %}<|"|>{{ value }}<|"|>'
    "{% elif value is mapping %}{{ '{' }}{% for key, item in value.items() %}"
    "{{ ',' if not loop.first }}{{ key }}:{{ show(item) }}{% endfor %}}"
    "{% elif value is sequence %}[{% for item in value %}{{ ',' if not loop.first }}{{ show(item) }}{% endfor %}]"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
)


def each_argument(text):
    return "{% for key, value in f.arguments.items() %}" + text + "{% endfor %}"


def template(call, before="", between="", after="", head=""):
    """`call` renders the function `f`. The other three surround and separate a message's calls."""
    calls = "{% for call in m.tool_calls %}{% set f = call.function %}"
    calls += "{% if not loop.first %}" + between + "{% endif %}" + call + "{% endfor %}"
    return (
        head + "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
        "{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% if m.tool_calls %}" + before + calls + after + "{% endif %}<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    ).replace("\n", "{{ '\\n' }}")


FORMATS = {
    "hermes": {
        "template": template(f'<tool_call>\n{{"name": "{NAME}", "arguments": {JSON}}}\n</tool_call>', between="\n"),
        "marks": ["<tool_call>", "</tool_call>"],
    },
    "qwen_xml": {
        "template": template(
            f"<tool_call>\n<function={NAME}>\n"
            + each_argument("<parameter={{ key }}>\n" + PYTHON + "\n</parameter>\n")
            + "</function>\n</tool_call>"
        ),
        "marks": ["<tool_call>", "</tool_call>"],
    },
    "glm": {
        "template": template(
            f"\n<tool_call>{NAME}\n"
            + each_argument("<arg_key>{{ key }}</arg_key>\n<arg_value>" + BARE + "</arg_value>\n")
            + "</tool_call>"
        ),
        "special": ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    },
    "llama": {
        "template": template(f'{{"name": "{NAME}", "parameters": {JSON}}}', between="; ", head="<|start_header_id|>"),
        "special": ["<|python_tag|>", "<|start_header_id|>"],
    },
    "mistral": {
        "template": template(f"[TOOL_CALLS]{NAME}[CALL_ID]a1b2c3d4e[ARGS]{JSON}", head="{# [THINK] [/THINK] #}"),
        "special": ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", "[IMG]"],
    },
    "mistral_list": {
        "template": template('{{ (f | tojson)[:-1] }}, "id": "a1b2c3d4e"}', "[TOOL_CALLS][", ", ", "]"),
        "special": ["[TOOL_CALLS]"],
    },
    "gemma": {
        "template": template(
            f"<|tool_call>call:{NAME}{{{{ show(f.arguments) }}}}<tool_call|>",
            head=GEMMA_VALUE + "{# <|channel>thought #}",
        ),
        "special": ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    },
    "deepseek": {
        "template": template(f"{CALL_BEGIN}{NAME}{SEP}{JSON}{CALL_END}", CALLS_BEGIN, after=CALLS_END),
        "special": DEEPSEEK_MARKS,
    },
    "deepseek_fenced": {
        "template": template(
            f"{CALL_BEGIN}function{SEP}{NAME}\n```json\n{JSON}\n```{CALL_END}", CALLS_BEGIN, "\n", CALLS_END
        ),
        "marks": DEEPSEEK_MARKS,
    },
    "dsml": {
        "template": template(
            f'<{DSML}invoke name="{NAME}">\n'
            + each_argument(
                f'<{DSML}parameter name="{{{{ key }}}}" string="{{{{ (value is string) | tojson }}}}">'
                f"{BARE}</{DSML}parameter>\n"
            )
            + f"</{DSML}invoke>\n",
            f"\n\n<{DSML}function_calls>\n",
            after=f"</{DSML}function_calls>",
        ),
        "special": [DSML],
    },
    "harmony": {
        "template": template(
            f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{JSON}<|call|>",
            between="<|start|>assistant",
        ),
        "special": [*HARMONY_MARKS, "<|call|>"],
    },
}


def calling(*calls, content=""):
    """The assistant's message that makes these calls, each a name and its arguments."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    made = [{"id": f"call0000{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": made}


def rendered(tokenizer, *calls):
    """What a model of this format writes to make the calls."""
    text = tokenizer.apply_chat_template([calling(*calls)], tokenize=False)
    return text.partition("assistant:")[2].removesuffix("<|stop|>")
