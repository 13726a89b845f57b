"""Where a model comes from: a Hub id, a folder or a URL. Opening one imports neither torch nor transformers."""

import json
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from rayresume.core.request import Json
from rayresume.core.weights import Checksums, file_key, range_key, range_of
from rayresume.errors import ModelError, UsageError
from rayresume.model.loader.files import Files, LocalFiles
from rayresume.model.loader.weights_layout import fingerprint
from rayresume.storage.urls import Url, local_path

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from rayresume.model.loader.weights import LazyTensor

CONFIGS = ("config.json", "adapter_config.json")
VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model", "vocab.json", "vocab.txt"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model", "prophetnet.tokenizer"),
)
# The files that describe a model, apart from its weights. All are named here, because a web server lists no files.
DESCRIPTIONS = (
    *(*CONFIGS, *VOCABULARIES, "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "bpe.codes"),
    *("source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json", "emoji.json", "dict.txt"),
)
NAMED_TEMPLATES = "additional_chat_templates"  # a folder
USUAL_TEMPLATES = tuple(f"{NAMED_TEMPLATES}/{name}.jinja" for name in ("default", "tool_use", "rag"))
CODE = (".py", ".tiktoken")
# The files that hold or index the weights, in order of preference.
WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)
# The fields of config.json that are decoding defaults.
GENERATION_FIELDS = re.compile(
    r"(bos|eos|pad|decoder_start|forced_bos|forced_eos)_token_id|(max|min)_(length|new_tokens)|do_sample|temperature"
    r"|(top|min|typical)_p|top_k|num_(beams|beam_groups|return_sequences)|early_stopping|bad_words_ids"
    r"|(length|diversity|repetition)_penalty|(encoder_)?no_repeat_ngram_size|(begin_)?suppress_tokens"
)
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
FINGERPRINT_READS = 4096  # for all of a model's weights files together
THREADS = 16
CHECKSUM_PART = 1 << 24  # bytes that are read at once


class _Seal(NamedTuple):
    """A file as it was when the model was opened."""

    stamp: str
    content_hash: str


@dataclass(frozen=True)
class ModelSource:
    """A model's content, pinned. Small and picklable, so that the driver opens it once and sends it to the stages."""

    name: str
    digest: str
    trust_remote_code: bool
    _files: Files = field(repr=False, compare=False)
    _descriptions: tuple[str, ...] = field(repr=False)
    _weights: str | None = field(repr=False)  # the only weights file, or the index of several
    _seals: Mapping[str, _Seal] = field(repr=False, compare=False)  # by file. Empty for a model pinned to a commit.
    templates_digest: str | None = None  # the digest of its named chat templates, where a commit doesn't cover them
    checksums: Checksums = field(default_factory=dict, repr=False, compare=False)  # of the ranges this process has read

    @property
    def weight_stamps(self) -> dict[str, str]:
        """Each weights file's stamp when the model was opened, by `file_key`. A model pinned to a commit has none."""
        stamps = {}
        for file, seal in self._seals.items():
            if self._holds_weights(file):
                stamps[file_key(self.digest, file)] = seal.stamp
        return stamps

    def checksum(self, file: str, place: str) -> str:
        """The checksum of a range of a weights file, as a stage that read the range would have reported it."""
        start, stop = range_of(place)
        digest = xxhash.xxh3_64()
        for offset in range(start, stop, CHECKSUM_PART):
            digest.update(self._files.peek(file, offset, min(offset + CHECKSUM_PART, stop)))
        return digest.hexdigest()

    def has(self, file: str) -> bool:
        """Whether the model has this config, tokenizer, template or code file."""
        return file in self._descriptions

    @property
    def has_chat_template(self) -> bool:
        if self.has("tokenizer_config.json") and self.read_json("tokenizer_config.json").get("chat_template"):
            return True
        return any(map(self.has, ("chat_template.jinja", "chat_template.json", USUAL_TEMPLATES[0])))

    def read_json(self, file: str) -> Json:
        self._verify(file)
        try:
            value = json.loads(self._files.path(file).read_bytes())
        except (ValueError, RecursionError) as error:
            raise self._files.error(file, f"is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise self._files.error(file, "is not a JSON object")
        return value

    def folder(self, *, tokenizer: bool = True) -> Path:
        """A folder on this node with the config, any trusted code and the tokenizer, for transformers to read."""
        files = [file for file in self._descriptions if tokenizer or file in CONFIGS or file.endswith(CODE)]
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(self._verify, files))
            paths = list(pool.map(self._files.path, files))
        return paths[0].parent

    def config(self) -> "PreTrainedConfig":
        from transformers import CONFIG_MAPPING, AutoConfig

        if not self.has("config.json"):
            raise ModelError(f"{self.name} is an adapter, not a model: it has no config.json.")
        stored = self.read_json("config.json")
        kind = stored.get("model_type")
        is_known = isinstance(kind, str) and kind in CONFIG_MAPPING
        has_code = "AutoConfig" in (stored.get("auto_map") or ())
        if not is_known and has_code and not self.trust_remote_code:
            raise ModelError(f"{self.name} brings its own code. Read it, then pass trust_remote_code=True.")
        if not is_known and not has_code:
            raise ModelError(f"{self.name} has the model_type {kind!r}, which the installed transformers doesn't know.")
        folder = self.folder(tokenizer=False)
        try:
            return AutoConfig.from_pretrained(folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # each config class validates in its own way
            raise self._files.error("config.json", f"is invalid: {error}") from error

    def generation_config(self) -> Json:
        """The model's decoding defaults, which older models keep in config.json."""
        if self.has("generation_config.json"):
            return self.read_json("generation_config.json")
        config = self.read_json("config.json")
        fields = [*(config.get("text_config") or {}).items(), *config.items()]
        return {name: value for name, value in fields if GENERATION_FIELDS.fullmatch(name) and value is not None}

    def tensors(self) -> "dict[str, LazyTensor]":
        """A `state_dict` for `from_pretrained`. A tensor is fetched when it is indexed, and not kept."""
        from rayresume.model.loader.weights import lazy_tensors

        on_read = self._note_read if self._seals else None
        return lazy_tensors(self._files, self._shards(), self._index(), self._verify, on_read)

    def _note_read(self, file: str, start: int, data: memoryview) -> None:
        ranges = self.checksums.setdefault(file_key(self.digest, file), {})
        ranges[range_key(start, start + len(data))] = xxhash.xxh3_64_hexdigest(data)

    def _index(self) -> dict[str, str] | None:
        """The file that holds each tensor. None if the weights are in one file."""
        if not (self._weights and self._weights.endswith(".json")):
            return None
        index = self.read_json(self._weights).get("weight_map")
        if not (index and isinstance(index, dict)):
            raise self._files.error(self._weights, "has no weight_map")
        for file in index.values():
            if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
                raise self._files.error(self._weights, f"names the shard {file!r}, which is outside the model")
        return index

    def _shards(self) -> list[str]:
        if self._weights is None:
            raise ModelError(f"{self.name} has no weights: there is no model.safetensors, pytorch_model.bin or index.")
        index = self._index()
        return sorted(set(index.values())) if index else [self._weights]

    def _holds_weights(self, file: str) -> bool:
        return not self.has(file) and not file.endswith(".json")

    def _hash(self, file: str, num_shards: int) -> str:
        """A hash of a file's content. A weights file is only sampled, with its share of `FINGERPRINT_READS`."""
        if not self._holds_weights(file):
            return xxhash.xxh3_128_hexdigest(self._files.path(file).read_bytes())
        with ThreadPoolExecutor(THREADS) as pool:
            return fingerprint(self._files, file, FINGERPRINT_READS // num_shards + 1, pool)

    def _verify(self, file: str) -> None:
        """Refuse a file that has changed. A replacement stage must not load a checkpoint that was overwritten."""
        seal = self._seals.get(file)
        if seal is None or self._files.stamp(file) == seal.stamp:
            return
        if self._hash(file, len(self.weight_stamps)) != seal.content_hash:
            raise self._files.error(file, "has changed since the model was opened, or differs between nodes")

    def _sealed(self, shards: list[str]) -> "ModelSource":
        """A copy with a seal for each file, and a digest of them all. This pins a model that has no commit."""
        names = {*self._descriptions, *shards}
        if shards and self._weights:
            names.add(self._weights)
        files = sorted(names)

        def seal(file: str) -> _Seal:
            return _Seal(stamp=self._files.stamp(file), content_hash=self._hash(file, len(shards)))

        with ThreadPoolExecutor(4) as pool:
            seals = dict(zip(files, pool.map(seal, files), strict=True))

        def digest_of(some_files: list[str]) -> str:
            hashes = [seals[file].content_hash for file in some_files]
            return xxhash.xxh3_128_hexdigest(json.dumps([some_files, hashes]).encode())

        # Stored runs have digests that leave the named templates out, so those get one of their own.
        templates = [file for file in files if _is_named_template(file)]
        others = [file for file in files if file not in templates]
        templates_digest = digest_of(templates) if templates else None
        return replace(self, digest=digest_of(others), templates_digest=templates_digest, _seals=seals)


def _is_named_template(file: str) -> bool:
    folder, _, name = file.rpartition("/")
    return folder == NAMED_TEMPLATES and name.endswith(".jinja")


def open_source(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    weights: bool = True,
    weight_files: tuple[str, ...] = WEIGHTS,
) -> ModelSource:
    """Find a model or an adapter and pin its content. `weights=False` is for callers that need only the config."""
    weight_files = weight_files if weights else ()
    files, present, commit = _locate(model, revision, storage_options, weight_files)
    config = next((file for file in CONFIGS if file in present), None)
    if config is None:
        gguf = " GGUF files are not supported." if any(file.endswith(".gguf") for file in present) else ""
        raise ModelError(f"{files.name} is not a transformers model: it has no config.json.{gguf}")
    descriptions = [file for file in DESCRIPTIONS if file in present]
    if trust_remote_code:
        descriptions += sorted(file for file in present if file.endswith(CODE) and "/" not in file)
    descriptions += sorted(filter(_is_named_template, present))
    files.bundle(descriptions)
    source = ModelSource(
        name=files.name,
        digest=commit or "",
        trust_remote_code=trust_remote_code,
        _files=files,
        _descriptions=tuple(descriptions),
        _weights=next((file for file in weight_files if file in present), None),
        _seals={},
    )
    source.read_json(config)  # A gated model lists its files, and refuses only now.
    shards = source._shards() if weights else []
    return source if commit else source._sealed(shards)


def is_hub_id(model: object) -> bool:
    """Whether it looks like a repository's name on the Hub. A local path of the same name comes first."""
    return isinstance(model, str) and bool(HUB_ID.fullmatch(model)) and not os.path.exists(model)  # noqa: PTH110


def _locate(
    model: str | os.PathLike[str],
    revision: str | None,
    storage_options: Mapping[str, Any] | None,
    weights: tuple[str, ...],
) -> tuple[Files, set[str], str | None]:
    """A model's files, the names of those present, and the commit if the place has such a thing."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ModelError(f"The model must be a Hub id, a folder or a URL, not {model!r:.80}.")
    text = os.fspath(model)
    if is_hub_id(model):
        from rayresume.model.loader.hub import pin

        needed = [CONFIGS, weights] if weights else [CONFIGS]
        hub, present = pin(text, revision, needed)
        return hub, present, hub.commit
    if revision is not None:
        raise UsageError("revision applies only to a model on the Hub, not to a folder or a URL.")
    path = local_path(text)
    if path:
        local = LocalFiles(path)
        return local, local.listing(NAMED_TEMPLATES), None
    from rayresume.model.loader.remote import RemoteFiles

    remote = RemoteFiles(Url(text, options=dict(storage_options or {}), retry_seconds=Files.RETRY_SECONDS))
    candidates = (*DESCRIPTIONS, *USUAL_TEMPLATES, *weights)
    return remote, remote.listing(candidates, NAMED_TEMPLATES), None
