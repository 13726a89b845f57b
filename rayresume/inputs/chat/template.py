"""Chat messages to a prompt's text, through the model's template. No message is dropped silently."""

import inspect
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from rayresume.core.options import Options
from rayresume.core.request import Json
from rayresume.errors import UsageError
from rayresume.inputs.chat import forms as chat_forms
from rayresume.inputs.chat.response_formats import REASONING_FIELDS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("rayresume")

TRUSTED_ROLES = ("system", "developer", "assistant")  # their messages may hold special tokens
# A trial rendering has this, with the message's number, after each message's text. Digits survive a template's filters.
MARK = "7305918264"
MARKS = re.compile(MARK + r"(\d{8})(?!'}])")  # not if the template printed a list of parts as Python does


def render_chat(
    tokenizer: "PreTrainedTokenizerBase",
    messages: Sequence[Mapping[str, Any]],
    now: datetime | None = None,
    options: Options | None = None,
    protect: Callable[[str], str] = str,
    checks_calls: bool = True,
) -> str:
    """The messages, followed by the start of the answer. A template that writes the date is given `now`.

    What users and tools have said goes through `protect` first. With `checks_calls`, no tool call may be left out.
    """
    from rayresume.model.transformers_private import apply_chat_template_at  # it imports torch

    if not isinstance(messages, Sequence) or not messages:
        raise UsageError("A chat prompt must be a list of at least one message.")
    chat = [_checked(f"messages[{number}]", message) for number, message in enumerate(messages)]
    ending = _ending(chat[-1], options.continue_final_message if options else False)
    template = str(tokenizer.chat_template)
    if checks_calls and "tool_calls" not in template:
        chat = [chat_forms.with_calls_as_content(message, template) for message in chat]
    for message in chat:
        if message["role"] not in TRUSTED_ROLES:
            message["content"] = protect(message["content"])
    if not tokenizer.chat_template:
        raise UsageError("This model has no chat template. Give it a string instead of messages.")
    if not re.search(r"""['"]developer\\?['"]""", template):  # it knows only the older name
        chat = [message | {"role": "system"} if message["role"] == "developer" else message for message in chat]

    variables = _variables(tokenizer, options) if options else {}
    render = partial(apply_chat_template_at, now or datetime.now(), tokenizer, **variables, **ending)
    refusals = []
    for form in chat_forms.forms(chat, json.loads(options.tools) if options and options.tools else None):
        try:
            return _render_whole(partial(render, tools=form.tools), form.messages, checks_calls)
        except UsageError as error:
            refusals.append(error)
    raise refusals[0]


def _ending(last: Json, continued: bool | str) -> Json:
    """Whether the prompt ends with the start of a new answer, or within the last message."""
    if not continued:
        return {"add_generation_prompt": True}
    field = "content" if continued is True else continued
    if last["role"] != "assistant" or not isinstance(last.get(field), str) or not last[field].strip():
        raise UsageError(f"continue_final_message needs a last message from the assistant, with some {field}.")
    if "tool_calls" in last or (field != "content" and last["content"]):
        raise UsageError(f"continue_final_message would cut off what the last message has after its {field}.")
    return {"continue_final_message": continued}


def require_tools(text: str, options: Options) -> None:
    """A model can't choose among tools that its prompt, `text`, doesn't show."""
    if not options.tools or options.tool_choice != "auto":
        return
    for tool in json.loads(options.tools):
        name = tool["function"]["name"]
        if name not in text and json.dumps(name) not in text:
            raise UsageError(
                f"The model's chat template leaves out the tool {name!r:.80}, so the model could never call it. "
                'Use a model that takes tools, or tool_choice="required", which works on any.'
            )


def _variables(tokenizer: "PreTrainedTokenizerBase", options: Options) -> Json:
    """What the options give the template."""
    variables, template = json.loads(options.chat_template_kwargs or "{}"), str(tokenizer.chat_template)
    if variables:
        # Such as `chat_template`, with which a server's client could run a template of its own.
        reserved = {
            "self",
            "now",
            "tokenizer",
            "messages",
            *inspect.signature(tokenizer.apply_chat_template).parameters,
        }
        for name in variables.keys() & reserved - {"documents"}:
            raise UsageError(f"chat_template_kwargs can't set {name}, which is not a variable of the template.")
    if (effort := options.reasoning_effort) and "enable_thinking" in template:
        variables.setdefault("enable_thinking", effort != "none")
    if effort and ("reasoning_effort" in template or "enable_thinking" not in template):
        variables.setdefault("reasoning_effort", effort)
    names = [*variables, "tools"] if options.tools else variables
    if unused := [name[:80] for name in names if name not in template]:
        _warn_unused(unused[0])
    return variables


@lru_cache(maxsize=64)
def _warn_unused(name: str) -> None:
    log.warning("The model's chat template does not use %r, so the model never sees it.", name)


def _render_whole(render: Callable[..., str], chat: list[Json], checks_calls: bool) -> str:
    # Most templates read content as a string. Some read only a list of parts, and skip a string or fail on it.
    try:
        as_parts, refusal = _dropped(render, chat, set()), None
    except UsageError as error:
        as_parts, refusal = set(range(len(chat))), error
    try:
        dropped = as_parts and _dropped(render, chat, as_parts)
    except UsageError:
        dropped = as_parts
    if dropped:
        which = f"messages[{min(dropped)}], whose role is {chat[min(dropped)]['role']!r:.40}"
        raise refusal or UsageError(f"The model's chat template would leave out {which}. Use another role or order.")
    if checks_calls:
        _require_calls(render, chat, as_parts)
    return _apply(render, chat, as_parts)


def _require_calls(render: Callable[..., str], chat: list[Json], as_parts: set[int]) -> None:
    """A trial rendering has a mark after the name of each call."""
    places: list[int] = []  # of each call's message

    def marked(place: int, function: Json) -> Json:
        places.append(place)
        return function | {"name": f"{function['name']}{MARK}{len(places) - 1:08}"}

    trial = [chat_forms.with_functions(message, partial(marked, place)) for place, message in enumerate(chat)]
    if not places:
        return
    dropped = set(range(len(places))) - set(map(int, MARKS.findall(_apply(render, trial, as_parts))))
    if dropped:
        raise UsageError(
            f"The model's chat template would leave out a tool call of messages[{places[min(dropped)]}]. "
            "Use a model that takes tools, or write the call into the message's content."
        )


def _dropped(render: Callable[..., str], chat: list[Json], as_parts: set[int]) -> set[int]:
    """The messages whose text the template leaves out. It may show a tool call in place of that message's text."""
    wanted = {n for n, message in enumerate(chat) if message["content"].strip() and not message.get("tool_calls")}
    marked = [m | {"content": f"{m['content']} {MARK}{n:08}"} if n in wanted else m for n, m in enumerate(chat)]
    return wanted - set(map(int, MARKS.findall(_apply(render, marked, as_parts))))


def _apply(render: Callable[..., str], chat: list[Json], as_parts: set[int]) -> str:
    chat = [
        m | {"content": [{"type": "text", "text": m["content"]}]} if n in as_parts else m for n, m in enumerate(chat)
    ]
    try:
        return render(chat)
    except Exception as error:  # a template is a program, and may fail in any way
        raise UsageError(f"The model's chat template refused the messages: {error}") from None


def _checked(where: str, message: Any) -> Json:
    """A message with its content as one string. Given a list of parts, most templates print the list."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise UsageError(f"{where} must have a role and content, like {{'role': 'user', 'content': 'Hello'}}.")
    needs_content = not any(name in message for name in ("tool_calls", *REASONING_FIELDS))
    try:
        message = chat_forms.plain_message(message)
    except RecursionError:
        raise UsageError(f"{where} is nested too deeply.") from None
    content = message.get("content")
    if content is None and not needs_content:
        content = ""
    if isinstance(content, list | tuple):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise UsageError(f"{where}.content has a part that is not text. Only text is supported.")
        content = "\n".join(map(str, texts))
    if not isinstance(content, str):
        raise UsageError(f"{where}.content must be a string, not {content!r:.40}.")
    return {**message, "content": content}
