"""Turns chat messages into a prompt's text, through the model's template. No message is dropped silently."""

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
from rayresume.inputs.chat.completeness import render_whole
from rayresume.inputs.chat.response_formats import REASONING_FIELDS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("rayresume")

TRUSTED_ROLES = ("system", "developer", "assistant")  # their messages may hold special tokens
DEVELOPER_ROLE = re.compile(r"""['"]developer\\?['"]""")  # as a template that knows this role names it


def render_chat(
    tokenizer: "PreTrainedTokenizerBase",
    messages: Sequence[Mapping[str, Any]],
    now: datetime | None = None,
    options: Options | None = None,
    protect: Callable[[str], str] = str,
    checks_calls: bool = True,
) -> str:
    """The messages, followed by the start of the answer. A template that writes the date is given `now`.

    The content from users and tools goes through `protect` first. With `checks_calls`, no tool call may be left out.
    """
    from rayresume.model.transformers_light import apply_chat_template_at  # It imports transformers.

    if not isinstance(messages, Sequence) or not messages:
        raise UsageError("A chat prompt must be a list of at least one message.")
    chat = [_checked(f"messages[{number}]", message) for number, message in enumerate(messages)]
    continued = options.continue_final_message if options else False
    ending = _ending(chat[-1], continued)
    template = str(tokenizer.chat_template)
    if checks_calls and "tool_calls" not in template:
        chat = [chat_forms.with_calls_as_content(message, template) for message in chat]
    for message in chat:
        if message["role"] not in TRUSTED_ROLES:
            message["content"] = protect(message["content"])
    if not tokenizer.chat_template:
        raise UsageError("This model has no chat template. Give it a string instead of messages.")
    if not DEVELOPER_ROLE.search(template):  # then the template knows this role only by its older name
        for message in chat:
            if message["role"] == "developer":
                message["role"] = "system"

    variables = _variables(tokenizer, options) if options else {}
    tools = json.loads(options.tools) if options and options.tools else None
    render = partial(apply_chat_template_at, now or datetime.now(), tokenizer, **variables, **ending)
    refusals = []
    for form in chat_forms.forms(chat, tools):
        try:
            return render_whole(partial(render, tools=form.tools), form.messages, checks_calls)
        except UsageError as error:
            refusals.append(error)
    raise refusals[0]


def _ending(last: Json, continued: bool | str) -> Json:
    """The template's argument that ends the prompt with the start of a new answer, or within the last message."""
    if not continued:
        return {"add_generation_prompt": True}
    field = "content" if continued is True else continued
    text = last.get(field)
    if last["role"] != "assistant" or not isinstance(text, str) or not text.strip():
        raise UsageError(f"continue_final_message needs a last message from the assistant, with some {field}.")
    if "tool_calls" in last or (field != "content" and last["content"]):
        raise UsageError(f"continue_final_message would cut off what the last message has after its {field}.")
    return {"continue_final_message": continued}


def require_tools(text: str, options: Options) -> None:
    """Refuse a prompt, `text`, that doesn't show all the tools among which the model is to choose."""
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
    """The variables that the options give the template."""
    variables = json.loads(options.chat_template_kwargs or "{}")
    template = str(tokenizer.chat_template)
    if variables:
        _refuse_reserved_names(tokenizer, variables)
    effort = options.reasoning_effort
    if effort:
        has_switch = "enable_thinking" in template
        if has_switch:
            variables.setdefault("enable_thinking", effort != "none")
        if "reasoning_effort" in template or not has_switch:
            variables.setdefault("reasoning_effort", effort)
    names = list(variables)
    if options.tools:
        names.append("tools")
    unused = [name for name in names if name not in template]
    if unused:
        _warn_unused(unused[0][:80])
    return variables


def _refuse_reserved_names(tokenizer: "PreTrainedTokenizerBase", variables: Json) -> None:
    """One such name is `chat_template`, with which a server's client could run a template of its own."""
    reserved = {"self", "now", "tokenizer", "messages"}
    reserved.update(inspect.signature(tokenizer.apply_chat_template).parameters)
    reserved.discard("documents")  # this parameter is only passed on to the template
    for name in variables:
        if name in reserved:
            raise UsageError(f"chat_template_kwargs can't set {name}, which is not a variable of the template.")


@lru_cache(maxsize=64)
def _warn_unused(name: str) -> None:
    log.warning("The model's chat template does not use %r, so the model never sees it.", name)


def _checked(where: str, message: Any) -> Json:
    """A copy of the message with its content as one string. Given a list of parts, most templates print the list."""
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
