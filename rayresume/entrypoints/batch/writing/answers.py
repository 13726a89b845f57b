"""The output row for a result, in OpenAI's shape or in our plain one."""

import xxhash

from rayresume.core.request import Json, Output, Result
from rayresume.entrypoints.batch.reading.rows import Row
from rayresume.entrypoints.openai.responses import ResponseBuilder, Vocabulary, finite
from rayresume.journal.failures import PLACE


def answer(row: Row, result: Result, model: str, vocabulary: Vocabulary | None = None) -> Json:
    """The output row. It depends on the arguments alone, so that a resumed run writes the same bytes."""
    error = _error(row, result)
    if row.is_openai:
        return _openai_answer(row, result, error, model, vocabulary)
    return plain_answer(result) | {"id": row.id, "error": error}


def _error(row: Row, result: Result) -> str | None:
    """The row's error, which starts with the place that the row has now."""
    if row.error:
        return row.error
    if result.error:
        # A stored error may start with the place that the row had then.
        return f"{row.place}: {PLACE.sub('', result.error)}"
    if result.finish_reason == "cancelled":
        return f"{row.place}: The request was cancelled."
    return None


def _openai_answer(row: Row, result: Result, error: str | None, model: str, vocabulary: Vocabulary | None) -> Json:
    tag = xxhash.xxh3_128_hexdigest(repr((row.index, row.id, result.prompt_token_ids, result.token_ids)).encode())
    output_row: Json = {"id": f"batch_req_{tag}", "custom_id": row.id, "response": None, "error": None}
    if error:
        code = _error_code(row, result)
        output_row["error"] = {"code": code, "message": error, "line": row.line}
        if code == "invalid_request":  # With the other codes, the row keeps what the model wrote.
            return output_row
    assert row.call
    builder = ResponseBuilder(request=row.call, id=tag, model=model, vocabulary=vocabulary, reports_cache=False)
    output_row["response"] = {"status_code": 200, "request_id": f"req_{tag}", "body": builder.body([result])}
    return output_row


def _error_code(row: Row, result: Result) -> str:
    if row.error:
        return "invalid_request"
    if result._invalid_output:
        return "invalid_output"
    if result.finish_reason in ("stop", "length"):  # It was cut off before it was whole.
        return "incomplete_output"
    return "invalid_request"


def plain_answer(result: Result) -> Json:
    """A row with the fields of the first output. If there are several outputs, `outputs` has them all."""
    first = result.outputs[0]
    row = {
        "id": result.id,
        "text": first.text,
        "token_ids": first.token_ids,
        "finish_reason": first.finish_reason,
        "error": result.error,
        **_optional_fields(first),
    }
    if result.prompt_logprobs is not None:
        row["prompt_logprobs"] = [None if value is None else finite(value) for value in result.prompt_logprobs]
    if len(result.outputs) > 1:
        row["outputs"] = [_output(output) for output in result.outputs]
    return row


def _output(output: Output) -> Json:
    fields = {"text": output.text, "token_ids": output.token_ids, "finish_reason": output.finish_reason}
    return fields | _optional_fields(output)


def _optional_fields(output: Output) -> Json:
    fields: Json = {}
    if output._is_json:
        fields["parsed"] = output.parsed
    if output.reasoning:
        fields["reasoning"] = output.reasoning
    if output.tool_calls:
        fields["tool_calls"] = output.tool_calls
    if output.probs:
        fields["probs"] = output.probs
    if output.logprobs is not None:
        fields["logprobs"] = list(map(finite, output.logprobs))
    tops = output.top_logprobs
    if tops and any(tops):
        fields["top_logprobs"] = [{str(id): finite(value) for id, value in top.items()} for top in tops]
    return fields
