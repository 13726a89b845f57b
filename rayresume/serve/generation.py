"""What a client asks the server to generate, and the checks that it passes before the run takes it."""

import asyncio
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from rayresume.core.options import Options
from rayresume.core.request import Json, PromptInput, Request
from rayresume.core.validation import FieldError
from rayresume.driver.call import Call
from rayresume.driver.driver import Driver
from rayresume.errors import UsageError
from rayresume.inputs.admission import Admission
from rayresume.serve import limits
from rayresume.serve.config import ServerConfig
from rayresume.serve.idempotency import IdempotencyRecord


class GenerationRequest(NamedTuple):
    """An OpenAI or Triton request, in the form that they share."""

    prompts: Sequence[PromptInput]
    options: Json
    field: str  # the body's name for the prompts
    body: Any  # what a retry must repeat
    copies: int = 1  # how many times the response has each output
    key: str | None = None  # the Idempotency-Key header
    body_bytes: int = 0


class Preparer:
    """Checks and tokenizes requests. This is slow work, so it is called off the event loop."""

    def __init__(self, config: ServerConfig, driver: Driver, call: Call) -> None:
        self._config = config
        self._driver = driver
        self._call = call

    def prepare(
        self, request: GenerationRequest, record: IdempotencyRecord, client_left: threading.Event
    ) -> tuple[list[Admission], int]:
        """Return an admission for each prompt, numbered from 0, and the number of sequences that they run."""
        processor = self._driver.processor
        options = self._options(request.options)
        sequences = record.num_prompts * options.width
        limits.check_sequences(sequences * request.copies, self._config.max_sequences)
        limits.check_options(request.options, options, sequences, processor.shape.vocab_size)
        processor.check_grammar(options)

        admissions = []
        prompt_tokens = 0
        for part, prompt in enumerate(request.prompts):
            if client_left.is_set():
                raise asyncio.CancelledError
            limits.check_prompt(request.field, prompt, processor.max_model_len)
            # The seed is derived from this id, so a retry that has to start over draws the same tokens.
            seed_id = f"{record.key}-{part}"
            admission = self._call.prepare(part, Request(prompt, seed_id, **request.options))
            if admission.error:
                raise FieldError(f"Invalid {request.field}. {admission.error}", request.field)
            self._check_fits(request.field, admission, has_limit=options.max_new_tokens is not None)
            prompt_tokens += len(admission.prompt)
            limits.check_prompt_scores(prompt_tokens, options, request.copies)
            admissions.append(admission._replace(id=record.id(part)))
        return admissions, sequences

    def _options(self, given: Json) -> Options:
        """An error names the first option at fault that the client sent, and never one of the server's own."""
        try:
            return self._driver.processor.options(self._config.options, given)
        except FieldError as error:
            sent = [name for name in (error.field, *error.others) if name in given]
            raise FieldError(str(error), sent[0] if sent else None) from None
        except UsageError as error:
            raise FieldError(str(error)) from None

    def _check_fits(self, field: str, admission: Admission, has_limit: bool) -> None:
        """Refuse a request that the KV cache can't hold.

        A request with no limit of its own usually ends long before the model's, so only its prompt must fit.
        """
        options = admission.options
        assert options and self._driver.fleet
        prompt_length = self._driver.processor.prompt_length(admission.prompt, options)
        max_length = prompt_length
        if has_limit:
            max_length += options.max_new_tokens or 0
        reason = self._driver.fleet.shortfall(prompt_length, options, max_length)
        if reason:
            raise FieldError(f"The request is too large for this server. {reason}", field)
