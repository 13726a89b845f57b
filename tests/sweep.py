"""Compares every architecture, split, with the whole stock model, and writes the support table and its page.

python -m tests.sweep [MODEL_TYPE ...]
"""

import csv
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from rayresume.errors import ModelError
from rayresume.model.loader.source import open_source
from rayresume.model.split.architecture import build, quiet, trace_architecture
from rayresume.model.split.parallel_plan import require_divisible
from rayresume.model.verify.comparison import Comparison, compare, stock_logits
from rayresume.model.verify.support import Support, table
from rayresume.worker.assembly import assemble
from tests.chain import free_rendezvous, stock_model
from tests.tiny import tiny_config, tiny_model

ROOT = Path(__file__).parents[1]
TABLE, PAGE = ROOT / "rayresume/model/verify/architectures.tsv", ROOT / "docs/architectures.md"
CAUSAL = [(name, False) for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
SEQ2SEQ = [(name, True) for name in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES]
MULTIMODAL = sorted({(name, False) for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES} - {*CAUSAL})
MOST_PARAMETERS = 50_000_000
RANKS = 2


def checkpoint(folder, model_type, encoder_decoder):
    is_seq2seq = tiny_config(model_type).is_encoder_decoder
    overrides = {} if is_seq2seq == encoder_decoder else {"is_encoder_decoder": False}
    if overrides and (encoder_decoder or (model_type, False) not in CAUSAL):
        raise LookupError("it is of the other kind")
    with torch.device("meta"):
        if build(tiny_config(model_type, **overrides)).num_parameters() > MOST_PARAMETERS:
            raise LookupError("it stays large")
    return tiny_model(folder, model_type, towers=True, **overrides)


def sweep_one(folder, key):
    """None where the stock model can't be made small and run on text, so that there is nothing to compare with."""
    with quiet():
        try:
            source, model = open_source(checkpoint(folder, *key)), stock_model(folder)
            stock_logits(model, [3] * 8, 4 * key[1])
        except Exception as error:
            print(f"{key[0]}: {error!r:.200}")
            return None
        try:
            return compare(model, trace_architecture(source.config()), source.tensors(), assemble)
        except ModelError as error:
            return Support(reason=" ".join(str(error).split())[:200])


def sweep_rank(rank, rendezvous, working):
    """One rank's part in trying each plan, with a cut in the middle. Leaves a mark in each folder that passes."""
    torch.set_num_threads(1)
    for folder, support in working.items():
        source = open_source(folder)
        architecture = trace_architecture(source.config())
        cuts = sorted({0, architecture.cuts[len(architecture.cuts) // 2] if support.splits else 0})
        try:
            require_divisible(architecture, RANKS)
            with quiet():
                trial = Comparison(stock_model(folder), architecture, source.tensors(), assemble)
            trial.run(cuts, support, rank=rank, world_size=RANKS, rendezvous=rendezvous)
            (folder / f"rank-{rank}").touch()
        except Exception as error:
            print(f"{architecture.model_type} on rank {rank}: {error!r:.200}", flush=True)


def sweep(keys):
    results, folders = {}, {}
    with tempfile.TemporaryDirectory() as root:
        for index, key in enumerate(keys):
            folders[key] = Path(root) / str(index)
            if result := sweep_one(folders[key], key):
                results[key] = result
            print(*key, result, flush=True)
        working = {folders[key]: each for key, each in results.items() if each.paged or each.general}
        torch.multiprocessing.spawn(sweep_rank, (free_rendezvous(), working), RANKS)
        passed = {key: len(list(folders[key].glob("rank-*"))) == RANKS for key in results}
    return {key: each._replace(parallel=passed[key]) for key, each in results.items()}


def render_table(results):
    def word(flag):
        return "yes" if flag else "no"

    yield "model_type", "encoder_decoder", "paged", "general", "exact", "splits", "parallel", "reason"
    for (name, both), each in sorted(results.items()):
        general = each.general.value if each.general else "no"
        flags = map(word, (each.exact, each.splits, each.parallel))
        yield name, word(both), word(each.paged), general, *flags, each.reason or "-"


def render_page(results):
    working = {key: each for key, each in sorted(results.items()) if each.paged or each.general}
    causal = [working[key] for key in CAUSAL if key in working]
    lines = [
        "# Supported architectures",
        "",
        f"`python -m tests.sweep` wrote this page with transformers {transformers.__version__}.",
        "[Models](models.md) says what it compares, and what the runners are.",
        "",
        f"Of {len(CAUSAL)} causal language model types, {sum(each.splits for each in causal)} can be split, "
        f"and {sum(not each.splits for each in causal)} more run as one stage.",
        f"{sum(each.paged and each.splits for each in causal)} of those that split run on the paged runner, "
        f"{sum(each.exact and each.splits for each in causal)} of them with bit-identical logits on a CPU.",
    ]
    for title, keys in (("Decoder-only", CAUSAL), ("Encoder-decoder", SEQ2SEQ), ("Multimodal, as text", MULTIMODAL)):
        lines += ["", f"## {title}", "", "| `model_type` | Runner | Bit-identical | Splits | Tensor-parallel |"]
        lines.append("|---" * 5 + "|")
        for key, each in working.items():
            if key in keys:
                runner = "paged" if each.paged else f"general, {each.general.value}"
                flags = ("yes" if flag else "no" for flag in (each.exact, each.splits, each.parallel))
                lines.append(f"| {key[0]} | {runner} | {' | '.join(flags)} |")

    def names(keys):
        return ", ".join(f"`{name}`" + " (encoder-decoder)" * both for name, both in sorted(keys))

    refused = names(results.keys() - working.keys())
    lines += [
        "",
        "## Refused",
        "",
        f"These gave other logits than the whole model, or have no stack to cut: {refused}.",
    ]
    unknown = f"Any other type, such as those of which the sweep has no small model: {names({*CAUSAL} - {*results})}."
    return "\n".join([*lines, "", "## Checked at start-up", "", unknown, ""])


def main(model_types):
    torch.set_num_threads(1)
    keys = [key for key in (*CAUSAL, *SEQ2SEQ, *MULTIMODAL) if not model_types or key[0] in model_types]
    results = {key: each for key, each in table().items() if key not in keys} if model_types else {}
    results |= sweep(keys)
    with TABLE.open("w", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows(render_table(results))
    PAGE.write_text(render_page(results))


if __name__ == "__main__":
    main(sys.argv[1:])
