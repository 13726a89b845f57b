"""The editions of the rules by which a run turns its inputs into requests.

A run stores only the options that differ from their defaults. So when a default changes, a run that began before the
change keeps the old meaning, and its later rows agree with its first. Code asks `edition(rules)` for the one rule that
it needs. `journal/upgrade.py` deals with the files of old runs.
"""

from dataclasses import dataclass, fields

from rayresume.core.request import Json

FIRST_RULES = 1
CURRENT_RULES = 2


@dataclass(frozen=True)
class Edition:
    """The rules that the first edition lacked."""

    # Options
    filters_turn_sampling_on: bool = True  # `top_k`, `top_p` or `min_p` alone means `do_sample`
    follows_generation_config: bool = True  # each of the model's settings is either applied or refused
    stops_at_tokenizer_eos: bool = True
    switches_rope: bool = True  # a sequence that outgrows its first rotary frequencies runs again with the others

    # Prompts
    keeps_text_plain: bool = True  # special tokens in users' text stay text, and a chat must lose no tool or call
    drops_second_bos: bool = True

    # Outputs
    reads_all_formats: bool = True  # of reasoning and tool calls, and keeps the special tokens that it doesn't know
    rewrites_schemas: bool = True
    forces_tokens: bool = True  # text that a grammar fixes is added at once, in the tokenizer's own spelling
    compares_whole_labels: bool = True

    # Batch jobs
    screens_inputs: bool = True  # a file that would be misread is refused, and a row with only empty cells fails
    rows_choose_adapters: bool = True  # by an OpenAI row's `model`
    fails_cut_outputs: bool = True  # a constrained output that ends before it is whole

    # A run's identity
    records_templates_and_code: bool = True


_CURRENT = Edition()
_FIRST = Edition(**{field.name: False for field in fields(Edition)})


def edition(rules: int) -> Edition:
    return _FIRST if rules == FIRST_RULES else _CURRENT


def rules_of(run: Json) -> int:
    """The edition of the run whose run.json has these fields. With no fields, the run is new, and gets the latest."""
    return run["rules"] if run else CURRENT_RULES
