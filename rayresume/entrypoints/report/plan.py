"""A plan for a terminal."""

from rayresume.core.request import Json
from rayresume.entrypoints.report.words import failure_lines, one_line, place, size, span, table


def plan_text(plan: Json) -> str:
    stages, journal, gpus, cache = plan["stages"], plan["journal"], plan["gpus"], plan["prefix_cache"]
    where = f"{gpus} GPU{'s' * (gpus > 1)}" if gpus else "CPUs"
    where += f" of {size(plan['gpu_bytes'])}" if plan["gpu_bytes"] else ""
    rows: list[tuple[object, ...]] = [("stage", "layers", "weights", "KV a token", "room for KV", "in tokens")]
    for index, stage in enumerate(stages):
        sizes = [size(stage[name] or 0) for name in ("weight_bytes", "kv_bytes_per_token", "cache_bytes")]
        tokens = "-" if stage["cache_tokens"] is None else f"{stage['cache_tokens']:,}"
        rows.append((index, span(stage["layers"]), *sizes, tokens))
    requests = journal["requests_per_hour"]
    kinds = ", ".join(f"{count:,} {kind.upper()}" for kind, count in requests.items())
    copies, fewest = f"{plan['replicas']} replicas of " * (plan["replicas"] > 1), plan["min_stages"]
    resplit = [f"With too few GPUs for that, it re-splits over as few as {fewest}."] * (fewest < len(stages))
    lines = [
        f"{plan['model']}: {copies}{len(stages)} stage{'s' * (len(stages) > 1)} on {where}, in {plan['dtype']}",
        *resplit,
        "",
        *table([row if plan["gpu_bytes"] else row[:4] for row in rows]),
        "",
        f"A step takes up to {plan['max_batch_tokens']:,} positions (max_batch_tokens).",
        f"A replica runs up to {plan['max_live_requests']:,} sequences at once (max_live_requests).",
        "The prefix cache is on." if cache["enabled"] else f"The prefix cache is off: {cache['reason']}.",
        "",
        f"The journal, at {journal['tokens_per_second']:,.0f} tokens/s of prompts and answers together:",
        f"  {size(journal['activation_bytes_per_token'])} of activations a token, deleted as requests finish",
        f"  {size(journal['bytes_per_hour'])} written an hour",
        f"  {sum(requests.values()):,} requests an hour ({kinds})",
    ]
    least = min((stage["cache_tokens"] for stage in stages if stage["cache_tokens"] is not None), default=None)
    if least is not None and least < plan["max_model_len"]:
        lines += ["", f"The cache holds {least:,} tokens, fewer than the longest sequence's {plan['max_model_len']:,}."]
    if gpus and not plan["gpu_bytes"]:
        lines += ["", "Give --gpu to choose the stages and check the fit, or --gpus-per-stage 0 for CPUs."]
    return "\n".join(lines + (_input_lines(plan["input"], plan["max_model_len"]) if "input" in plan else []))


def _input_lines(input: Json, max_model_len: int) -> list[str]:
    tokens, too_long, files = input["prompt_tokens"], input["too_long"], input["files"]
    lines = [
        "",
        "The first prompt:",
        *(f"  {one_line(line)}" for line in (input["first_prompt"] or "").split("\n")),
        "",
    ]
    lines += [
        f"{input['rows']:,} rows in {files:,} file{'s' * (files > 1)}:",
        "  {total:,} prompt tokens: {least:,} to {most:,} a row, median {median:,}".format(**tokens),
        f"  at most {input['most_new_tokens']:,} new tokens",
        f"  {too_long['count']:,} too long for {max_model_len:,} tokens",
        *(one_line(f"    {place(row)}: {row['tokens']:,} tokens") for row in too_long["first"]),
    ]
    return lines + [""] * bool(input["failures"]) + failure_lines(input["failures"])
