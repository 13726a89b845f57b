"""The flags that say what a batch job reads, and how a row becomes a prompt."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from rayresume.entrypoints.batch.small_files import read_text
from rayresume.errors import UsageError

if TYPE_CHECKING:
    from rayresume.entrypoints.batch.spec import InputSpec

ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}


@dataclass
class InputFlags:
    input: Annotated[
        list[str] | None, Option("--input", "-i", help="A file, a folder or a glob: a path or a URL. May be repeated.")
    ] = None
    format: Annotated[str | None, Option(help="The input's: jsonl, json, csv, tsv, parquet or text.")] = None
    encoding: Annotated[str | None, Option(help="The input's, if it is neither UTF-8 nor UTF-16.")] = None
    template: Annotated[str | None, Option(help="The prompt, with {column} for a row's cell.")] = None
    template_file: Annotated[str | None, Option(metavar="FILE")] = None
    system: Annotated[str | None, Option(help="A system message for every row.")] = None
    system_file: Annotated[str | None, Option(metavar="FILE")] = None
    chat: Annotated[
        bool | None,
        Option("--chat/--no-chat", help="Ask as a chat's user. Default: with a template or system message."),
    ] = None
    id_column: Annotated[str | None, Option(help="The column with each row's id. Default: id.")] = None
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Only the first N rows.")] = None

    def spec(self, has_chat_template: bool, keep_columns: bool = False) -> "InputSpec":
        from rayresume.entrypoints.batch.reading.prompting import Prompting
        from rayresume.entrypoints.batch.spec import InputSpec

        if not self.input:
            raise UsageError("Give the rows with --input (-i).")
        template = _text("--template", self.template, self.template_file)
        system = _text("--system", self.system, self.system_file)
        if system and self.chat is False:
            raise UsageError("A system message needs a chat. With --no-chat, write it into the template.")
        if (system or self.chat) and not has_chat_template:
            raise UsageError("This model has no chat template. Leave out --chat, and write any rules into --template.")
        chat = self.chat
        if chat is None:
            chat = has_chat_template and bool(template or system)
        return InputSpec(
            locations=self.input,
            format=self.format,
            encoding=self.encoding,
            prompting=Prompting(template=template, system=system, chat=chat, id_column=self.id_column),
            limit=self.limit,
            keep_columns=keep_columns,
        )


def _text(flag: str, typed: str | None, file: str | None) -> str | None:
    """The text that was typed after a flag, or that is in the file of its `-file` twin."""
    if typed is not None and file is not None:
        raise UsageError(f"Give {flag} or {flag}-file, not both.")
    if file is not None:
        text = read_text(f"{flag}-file", file).removesuffix("\n")  # An editor ends a file with a line break.
    elif typed is not None:
        text = re.sub(r"\\[nt\\]", lambda match: ESCAPES[match[0]], typed)  # A shell passes \n on as two characters.
    else:
        return None
    if not text.strip():
        raise UsageError(f"{flag} is empty.")
    return text
