"""Chat messages to a prompt's text, through the model's template. No message is dropped silently."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from rayresume.core.request import Json
from rayresume.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A trial rendering has this, with the message's number, after each message's text. Digits survive a template's filters.
MARK = "7305918264"
MARKS = re.compile(MARK + r"(\d{8})(?!'}])")  # not if the template printed a list of parts as Python does


def render_chat(tokenizer: "PreTrainedTokenizerBase", messages: Sequence[Mapping[str, Any]], now: datetime) -> str:
    """The messages, followed by the start of the answer. A template that writes the date is given `now`."""
    from rayresume.model.transformers_private import apply_chat_template_at  # it imports torch

    if not isinstance(messages, Sequence) or not messages:
        raise UsageError("A chat prompt must be a list of at least one message.")
    chat = [_checked(f"messages[{number}]", message) for number, message in enumerate(messages)]
    if not tokenizer.chat_template:
        raise UsageError("This model has no chat template. Give it a string instead of messages.")
    if not re.search(r"""['"]developer\\?['"]""", str(tokenizer.chat_template)):  # it knows only the older name
        chat = [message | {"role": "system"} if message["role"] == "developer" else message for message in chat]

    render = partial(apply_chat_template_at, now, tokenizer, add_generation_prompt=True)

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
    return _apply(render, chat, as_parts)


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
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list | tuple):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise UsageError(f"{where}.content has a part that is not text. Only text is supported.")
        content = "\n".join(map(str, texts))
    if not isinstance(content, str):
        raise UsageError(f"{where}.content must be a string, not {content!r:.40}.")
    return {**message, "content": content}
