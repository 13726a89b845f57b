"""Renders a chat only if the template shows all of it. Many templates silently skip what they don't expect.

A trial rendering has a mark and a number after each message's text, or after each call's name. A number that is missing
from the result shows what the template has left out.
"""

import re
from collections.abc import Callable
from functools import partial

from rayresume.core.request import Json
from rayresume.errors import UsageError
from rayresume.inputs.chat.forms import with_functions

Render = Callable[[list[Json]], str]  # runs the template on some messages

MARK = "7305918264"  # digits survive a template's filters
# A mark doesn't count if the template has printed a whole list of parts, as Python would.
NUMBERED_MARK = re.compile(MARK + r"(\d{8})(?!'}])")


def render_whole(render: Render, chat: list[Json], checks_calls: bool) -> str:
    """Raises `UsageError` if the template refuses the chat or leaves out a message, or a call if it `checks_calls`."""
    as_parts = _messages_that_need_parts(render, chat)
    if checks_calls:
        _require_calls(render, chat, as_parts)
    return _apply(render, chat, as_parts)


def _messages_that_need_parts(render: Render, chat: list[Json]) -> set[int]:
    """The numbers of the messages whose content the template shows only if it is a list of parts.

    Most templates read content as a string. Some read only a list of parts, and skip a string or fail on it.
    """
    refusal = None
    try:
        as_parts = _dropped_messages(render, chat, as_parts=set())
    except UsageError as error:
        as_parts = set(range(len(chat)))
        refusal = error
    if not as_parts:
        return as_parts
    try:
        dropped = _dropped_messages(render, chat, as_parts)
    except UsageError:
        dropped = as_parts
    if not dropped:
        return as_parts
    if refusal:
        raise refusal
    first = min(dropped)
    raise UsageError(
        f"The model's chat template would leave out messages[{first}], whose role is {chat[first]['role']!r:.40}. "
        "Use another role or order."
    )


def _dropped_messages(render: Render, chat: list[Json], as_parts: set[int]) -> set[int]:
    """The numbers of the messages whose text the template leaves out."""
    expected = set()
    trial = []
    for number, message in enumerate(chat):
        # A template may show a message's tool calls in place of its text.
        if message["content"].strip() and not message.get("tool_calls"):
            expected.add(number)
            trial.append(message | {"content": f"{message['content']} {_mark(number)}"})
        else:
            trial.append(message)
    return expected - _numbers_in(_apply(render, trial, as_parts))


def _require_calls(render: Render, chat: list[Json], as_parts: set[int]) -> None:
    message_of_call: list[int] = []  # for each call, the number of its message

    def marked(message_number: int, function: Json) -> Json:
        call_number = len(message_of_call)
        message_of_call.append(message_number)
        return function | {"name": f"{function['name']}{_mark(call_number)}"}

    trial = [with_functions(message, partial(marked, number)) for number, message in enumerate(chat)]
    if not message_of_call:
        return
    dropped = set(range(len(message_of_call))) - _numbers_in(_apply(render, trial, as_parts))
    if dropped:
        raise UsageError(
            f"The model's chat template would leave out a tool call of messages[{message_of_call[min(dropped)]}]. "
            "Use a model that takes tools, or write the call into the message's content."
        )


def _mark(number: int) -> str:
    return f"{MARK}{number:08}"


def _numbers_in(text: str) -> set[int]:
    return set(map(int, NUMBERED_MARK.findall(text)))


def _apply(render: Render, chat: list[Json], as_parts: set[int]) -> str:
    """Run the template. The messages whose numbers are in `as_parts` get their content as a list of one part."""
    messages = list(chat)
    for number in as_parts:
        part = {"type": "text", "text": chat[number]["content"]}
        messages[number] = chat[number] | {"content": [part]}
    try:
        return render(messages)
    except Exception as error:  # a template is a program, and may fail in any way
        raise UsageError(f"The model's chat template refused the messages: {error}") from None
