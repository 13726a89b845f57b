"""Puts together what turns a caller's prompts into requests, and their tokens into outputs."""

from functools import partial
from typing import TYPE_CHECKING

from rayresume.core.planning.shape import ModelShape
from rayresume.core.request import Json
from rayresume.core.rules import FIRST_RULES
from rayresume.driver.settings import Settings
from rayresume.inputs.admission import InputProcessor
from rayresume.inputs.defaults import generation_defaults, lacking_settings
from rayresume.inputs.tokenizer import Tokenizer
from rayresume.model.loader.source import ModelSource
from rayresume.outputs.parser.parser import StructureParser
from rayresume.sample.grammars import Grammars
from rayresume.storage.memo import remembered

if TYPE_CHECKING:
    from rayresume.model.loader.medusa import MedusaSource


def input_processor(
    source: ModelSource,
    settings: Settings,
    tokenizer: Tokenizer | None,
    virtual_tokens: dict[str, int],
    speculator: "MedusaSource | str | None" = None,
) -> InputProcessor:
    """`virtual_tokens` says how many virtual tokens each adapter puts before a prompt."""
    shape = _shape(source, settings, speculator)
    config = settings.generation_config(source)
    text = text_processing(tokenizer, is_seq2seq=bool(shape.encoder_layers)) if tokenizer else {}
    return InputProcessor(
        shape,
        shape.length_limit(settings.max_model_len),
        generation_defaults(config),
        adapters=virtual_tokens,
        lacking=lacking_settings(config),
        **text,
    )


def _shape(source: ModelSource, settings: Settings, speculator: "MedusaSource | str | None") -> ModelShape:
    """Describing a model imports torch, which a driver needs for nothing else. So it is done once on each machine."""

    def describe() -> ModelShape:
        from rayresume.worker import inspection

        return inspection.describe(source, settings.tensor_parallel, settings.quantization, speculator)

    if speculator or source.trust_remote_code:  # The shape then depends on more than the model's digest.
        return describe()
    return remembered(ModelShape, ("shape", source.digest, settings.tensor_parallel, settings.quantization), describe)


def text_processing(tokenizer: Tokenizer, is_seq2seq: bool) -> Json:
    """The fields of an `InputProcessor` that come from its tokenizer."""
    grammars = Grammars(tokenizer.vocabulary, tokenizer.spell)
    format = tokenizer.response_format()
    return {
        "encode": tokenizer.encode,
        "decode": tokenizer.decode,
        "spell": tokenizer.spell,
        "special_tokens": tokenizer.special_tokens,
        "tokenizer_eos": tokenizer.transformers.eos_token_id,
        "marks_responses": tokenizer.response_format(FIRST_RULES) is not None,
        "reasoning": format.reasoning if format else None,
        "call_opening": format.calls.opening if format and format.calls else None,
        "drops_space": is_seq2seq and tokenizer.drops_space,  # Any other model's output continues its prompt.
        "grammar_problem": grammars.problem,
        "parser": partial(StructureParser, tokenizer, grammars, is_seq2seq),
    }
