"""Compares every architecture, split, with the whole stock model, and writes the support table and its docs.

python -m tests.sweep [MODEL_TYPE ...]
"""

import csv
import sys
import tempfile
from collections import defaultdict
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
TABLE = ROOT / "rayresume/model/verify/architectures.tsv"
PAGE = ROOT / "docs/models.md"
HEADING = "## Supported architectures"  # The sweep writes the page from here to its end.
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


def word(flag):
    return "yes" if flag else "no"


def render_table(results):
    yield "model_type", "encoder_decoder", "paged", "general", "exact", "splits", "parallel", "reason"
    for (name, both), each in sorted(results.items()):
        general = each.general.value if each.general else "no"
        flags = map(word, (each.exact, each.splits, each.parallel))
        yield name, word(both), word(each.paged), general, *flags, each.reason or "-"


def render_names(keys):
    names = []
    for name, encoder_decoder in sorted(keys):
        names.append(f"`{name}` (encoder-decoder)" if encoder_decoder else f"`{name}`")
    return ", ".join(names)


def render_groups(working, keys):
    """A Markdown table with one row for all the types that have the same support."""
    groups = defaultdict(list)
    for key, support in working.items():
        if key in keys:
            runner = "paged" if support.paged else f"general, {support.general.value}"
            columns = (runner, word(support.exact), word(support.splits), word(support.parallel))
            groups[columns].append(key[0])

    lines = ["| Runner | Bit-identical | Splits | Tensor-parallel | `model_type` |", "|---|---|---|---|---|"]
    for columns in sorted(groups, reverse=True):
        lines.append(f"| {' | '.join(columns)} | {', '.join(groups[columns])} |")
    return "\n".join(lines)


def render_page(results):
    """The page on models, with its last section written anew."""
    working = {key: support for key, support in sorted(results.items()) if support.paged or support.general}
    causal = [working[key] for key in CAUSAL if key in working]
    splitting = [support for support in causal if support.splits]
    paged = [support for support in splitting if support.paged]
    exact = [support for support in splitting if support.exact]

    introduction, _, _ = PAGE.read_text().partition(HEADING)
    paragraphs = [
        introduction + HEADING,
        f"With transformers {transformers.__version__}, {len(splitting)} of {len(CAUSAL)} causal language model types "
        f"can be split, and {len(causal) - len(splitting)} more run as one stage.\n"
        f"Of those that split, {len(paged)} use the paged runner, and {len(exact)} have bit-identical logits on a CPU.",
    ]
    for title, keys in (("Decoder-only", CAUSAL), ("Encoder-decoder", SEQ2SEQ), ("Multimodal, as text", MULTIMODAL)):
        paragraphs += [f"### {title}", render_groups(working, keys)]

    refused = render_names(results.keys() - working.keys())
    unchecked = render_names(set(CAUSAL) - results.keys())
    paragraphs += [
        "### Other types",
        f"These are refused, because their logits differ or they have no stack of layers to cut: {refused}.",
        f"The sweep has no small model of these, so they are checked at start-up: {unchecked}.",
    ]
    return "\n\n".join(paragraphs) + "\n"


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
