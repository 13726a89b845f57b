"""Turns text and chat messages into token ids, and token ids back into text."""

import re
import threading
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rayresume.core.detokenizer import Decode
from rayresume.core.options import Options
from rayresume.core.request import FilledTemplate
from rayresume.core.rules import CURRENT_RULES, edition
from rayresume.errors import ModelError, UsageError
from rayresume.inputs.chat.plain_text import ControlTokens
from rayresume.inputs.chat.repeats import RepeatEncoder
from rayresume.inputs.chat.response_formats import TAG, ResponseFormat, response_format
from rayresume.inputs.chat.template import render_chat, require_tools
from rayresume.inputs.spelling import Spell, Speller
from rayresume.model.loader.source import VOCABULARIES, ModelSource
from rayresume.storage.memo import remembered

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PROBE = "Well , it isn't\n  café 😀."  # a text that a tokenizer's clean-up would change
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # how SentencePiece writes a single byte
MIN_ORDINARY_TOKENS = 128  # of a real tokenizer


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    for rank, byte in enumerate(others):
        alphabet[chr(256 + rank)] = byte
    return alphabet


BYTE_OF = _byte_level_alphabet()


class Tokenizer:
    """A transformers tokenizer that several threads may use."""

    def __init__(self, transformers: "PreTrainedTokenizerBase") -> None:
        self.transformers = transformers
        self._lock = threading.Lock()
        self._size = max(transformers.get_vocab().values()) + 1
        self._pieces: dict[int, bytes] = {}  # a cache for `piece_bytes`
        # A token's text depends on whether anything comes before it, so single tokens are decoded after this anchor.
        self._anchor = transformers.encode("a", add_special_tokens=False)
        bos = transformers.bos_token_id
        adds_bos = transformers.encode("a")[:1] == [bos]
        self._double_bos = [bos, bos] if adds_bos else None
        self._control_tokens = ControlTokens(transformers)
        self._repeats = RepeatEncoder(transformers)
        self._response_formats: dict[int, ResponseFormat | None] = {}  # by the edition of the rules

        self._backend: Any = None
        self._use_backend_if_it_agrees()
        decode_all = partial(self._decode, skip_special_tokens=False)
        self._anchor_text = decode_all(self._anchor)
        self.special_tokens = self._find_special_tokens()
        self.spell = Speller(partial(self.encode, add_special_tokens=False), decode_all, self.special_tokens)

    def _use_backend_if_it_agrees(self) -> None:
        """Decoding with the Rust backend is faster. But a few tokenizer classes change its text afterwards."""
        probe = [*self.transformers.encode(PROBE), *self.transformers.all_special_ids]
        backend = getattr(self.transformers, "backend_tokenizer", None)
        if backend is not None and backend.decode(probe, skip_special_tokens=True) == self.decode(probe):
            self._backend = backend

    def _find_special_tokens(self) -> dict[int, str]:
        """The tokens that `decode` leaves out, with their text."""
        candidates = {*self.transformers.all_special_ids, *self.transformers.added_tokens_decoder}
        anchor_text = self.decode(self._anchor)
        special = {}
        for id in candidates:
            if self.decode([*self._anchor, id]) == anchor_text:
                special[id] = self.transformers.convert_ids_to_tokens(id)
        return special

    def encode(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        now: datetime | None = None,
        options: Options | None = None,
        rules: int = CURRENT_RULES,
        add_special_tokens: bool = True,
    ) -> list[int]:
        """A string's tokens, or those of chat messages followed by the start of the answer."""
        text = self._text_of(prompt, now, options, rules)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(
                f"The prompt is not valid Unicode: it holds the lone surrogate U+{ord(text[error.start]):04X}."
            ) from None
        # transformers' `encode` switches off any padding or truncation that a user's call left on. After that it only
        # reads, so the lock is not held for the real text, which may take seconds.
        with self._lock:
            self.transformers.encode("", add_special_tokens=False)
        if not isinstance(prompt, str):
            add_special_tokens = False  # a chat template writes its own
        if self._control_tokens.has_hidden(text):
            ids = self._control_tokens.encode(text, add_special_tokens)
        elif not isinstance(prompt, str):
            ids = self._repeats.encode(text, options.cache_salt if options else None)
        else:
            ids = self.transformers.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        text_had_bos = add_special_tokens and ids[:2] == self._double_bos
        if text_had_bos and edition(rules).drops_second_bos:
            return ids[1:]
        return ids

    def _text_of(
        self, prompt: str | Sequence[Mapping[str, Any]], now: datetime | None, options: Options | None, rules: int
    ) -> str:
        """The text to tokenize, in which the special tokens that users spelled out are hidden."""
        if not edition(rules).keeps_text_plain:
            if isinstance(prompt, str):
                return prompt
            return render_chat(self.transformers, prompt, now, options, checks_calls=False)
        if isinstance(prompt, FilledTemplate):
            return self._control_tokens.hide(prompt)
        if isinstance(prompt, str):
            return prompt
        text = render_chat(self.transformers, prompt, now, options, protect=self._control_tokens.hide)
        if options:
            require_tools(text, options)
        return text

    def decode(self, ids: Sequence[int], keep: Collection[int] = ()) -> str:
        """The text without special tokens, except those in `keep`.

        An id beyond the vocabulary adds no text. A model may write one, as it may have more logits than tokens.
        """
        if keep:
            ids = [id for id in ids if id in keep or id not in self.special_tokens]
        return self._decode(ids, skip_special_tokens=not keep)

    def response_format(self, rules: int = CURRENT_RULES) -> ResponseFormat | None:
        if rules not in self._response_formats:
            self._response_formats[rules] = response_format(self.transformers, rules)
        return self._response_formats[rules]

    @property
    def drops_space(self) -> bool:
        """Whether a text loses the space that its first token starts with, as with SentencePiece."""
        token_has_space = self.piece_bytes(self._anchor[0]).startswith(b" ")
        return token_has_space and not self.decode(self._anchor).startswith(" ")

    def vocabulary(self) -> list[bytes | None]:
        """Each token's bytes, or None for one that is special or a marker such as `<think>`."""
        special = set(self.special_tokens)
        for id, token in self.transformers.added_tokens_decoder.items():
            if TAG.fullmatch(token.content):
                special.add(id)
        return [None if id in special else self._piece_bytes(id) for id in range(self._size)]

    def portable(self, source: ModelSource) -> tuple[Decode, Spell]:
        """`decode` and `spell` for another process. With a Rust backend, they need neither transformers nor torch."""
        backend = self._backend
        if backend is None:
            reloaded = _Reloaded(source)
            return reloaded.decode, reloaded.spell
        decode_all = partial(backend.decode, skip_special_tokens=False)
        spell = Speller(partial(_backend_ids, backend), decode_all, self.special_tokens)
        return partial(backend.decode, skip_special_tokens=True), spell

    def piece(self, id: int) -> str:
        """One token as it reads within a text, special or not. Part of a character reads like `\\xf0\\x9f`."""
        return self.piece_bytes(id).decode(errors="backslashreplace")

    def piece_bytes(self, id: int) -> bytes:
        if id not in self._pieces:
            self._pieces[id] = self._piece_bytes(id)
        return self._pieces[id]

    def _piece_bytes(self, id: int) -> bytes:
        # Alone, a SentencePiece token would lose its leading space.
        text = self._decode([*self._anchor, id], skip_special_tokens=False).removeprefix(self._anchor_text)
        if "\ufffd" in text:  # the token may be part of a character
            return self._raw_bytes(id) or text.encode()
        return text.encode()

    def _raw_bytes(self, id: int) -> bytes | None:
        """The bytes that a token's name stands for, if it is SentencePiece's byte token or a byte-level BPE's."""
        token = self.transformers.convert_ids_to_tokens(id)
        match = BYTE_TOKEN.fullmatch(token)
        if match:
            return bytes.fromhex(match[1])
        if set(token) <= BYTE_OF.keys():
            return bytes(BYTE_OF[letter] for letter in token)
        return None

    def _decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        if self._backend is not None:
            return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)  # it skips unknown ids
        known = [id for id in ids if id < self._size]
        return self.transformers.decode(
            known, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )


def _backend_ids(backend: Any, text: str) -> list[int]:
    return backend.encode(text, add_special_tokens=False).ids


class _Reloaded:
    """Stands in for a tokenizer that is sent to another process. It loads the tokenizer when it is unpickled."""

    _tokenizer: Tokenizer

    def __init__(self, source: ModelSource) -> None:
        self._source = source

    def __setstate__(self, state: dict[str, Any]) -> None:
        tokenizer = load_tokenizer(state["_source"])
        assert tokenizer is not None
        self._tokenizer = tokenizer

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids)

    def spell(self, text: str) -> list[int] | None:
        return self._tokenizer.spell(text)


def load_tokenizer(source: ModelSource) -> Tokenizer | None:
    """The model's tokenizer, or None if it has none and takes only token ids."""
    has_vocabulary = any(map(source.has, VOCABULARIES))
    if not (has_vocabulary or source.has("tokenizer_config.json")):
        return None
    folder = source.folder()
    try:
        stock = _load_stock(source, folder)
    except Exception as error:  # the Rust backend raises plain Exceptions
        raise ModelError(f"The tokenizer of {source.name} can't be loaded: {error}") from error
    # Without a vocabulary file, transformers invents a tokenizer that has little more than special tokens.
    # ByT5 has no such file either, but its tokenizer is real.
    if not has_vocabulary and len(stock) - len(stock.added_tokens_decoder) < MIN_ORDINARY_TOKENS:
        return None
    if not stock.chat_template and source.has("chat_template.json"):  # older multimodal checkpoints have it there
        stock.chat_template = source.read_json("chat_template.json").get("chat_template")
    return Tokenizer(stock)


def _load_stock(source: ModelSource, folder: Path) -> "PreTrainedTokenizerBase":
    """`AutoTokenizer` imports torch only to choose a class, so its choice is remembered."""
    import transformers

    from rayresume.model.transformers_light import import_models

    import_models()

    @cache
    def load_as_auto() -> "PreTrainedTokenizerBase":
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=source.trust_remote_code)

    def class_name() -> str | None:
        chosen = type(load_as_auto())
        return chosen.__name__ if getattr(transformers, chosen.__name__, None) is chosen else None

    if source.trust_remote_code:
        return load_as_auto()
    name = remembered(str | None, ("tokenizer", source.digest, folder), class_name)  # The folder's name counts too.
    is_loaded = load_as_auto.cache_info().currsize
    if is_loaded or name is None:
        return load_as_auto()
    return getattr(transformers, name).from_pretrained(folder)
