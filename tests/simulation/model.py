"""A model made of hashes. Like a real one, it turns any wrong cache or input into other tokens and no error."""

import math
from collections import defaultdict
from itertools import islice, product

import numpy as np

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.planning.shape import LayerShape, ModelShape
from rayresume.core.request import Score
from rayresume.core.runner import CacheKind, Candidate, RunnerInfo, Sample
from rayresume.core.search.beams import BeamSearch

VOCABULARY = 8
EOS = 7
POISON = 8  # It is outside the vocabulary, so the model never chooses it.
# Tokens 4 and 5 are halves of one character.
LETTERS = [b"a", b"b", b" ", b"cd", b"\xc3", b"\xa9", b"e", b"", b"!"]


def decode(tokens):
    return b"".join(LETTERS[token] for token in tokens).decode(errors="replace")


def is_windowed(layer):
    return layer != 1


def shape(layers=4, encoder_layers=0, max_length=4096):
    return ModelShape(
        model_type="fake",
        layers=(LayerShape(1, 1, 1),) * layers,
        embedding_parameters=0,
        head_parameters=0,
        tied=False,
        boundary_values=2,
        vocab_size=POISON + 1,
        max_length=max_length,
        dtype="float32",
        parameter_bytes=4,
        encoder_layers=encoder_layers,
    )


def mix(*values):
    return hash(values) & (2**63 - 1)  # The hash of integers is the same in every process.


def embed(value, options):
    """A salt changes the values here, as an adapter would, so that a hit across salts shows."""
    return mix(value, len(options.cache_salt)) if options.cache_salt else value


def encode_layer(layer, hidden):
    whole = mix(layer, *hidden)
    return [mix(value, whole) for value in hidden]


def visible(position, oldest, asked):
    """The positions from `oldest` up to `position` that are within the window that a request `asked` for, if any."""
    earlier = range(oldest, position)
    if not asked:
        return list(earlier)
    return [at for at in earlier if at < asked.sink or at > position - asked.recent]


def decode_position(layers, past, hidden, passes, window=0, asked=None):
    """Run one position through some layers. Returns what it leaves in each layer's cache, and its output.

    `past` has what each earlier position left. If the position `passes`, as an encoder's output does, its output is
    its input. `window` is the model's own, and `asked` is the request's.
    """
    columns = list(zip(*past, strict=True)) if past else [()] * len(layers)
    left = []
    for layer, column in zip(layers, columns, strict=True):
        oldest = max(0, len(column) - window + 1) if window and is_windowed(layer) else 0
        seen = [column[at] for at in visible(len(column), oldest, asked)] if asked else column[oldest:]
        left.append(mix(layer, hidden, *seen))
        if not passes:
            hidden = mix(hidden, left[-1])
    return tuple(left), hidden


def choose(hidden, options, index):
    draw = mix(hidden, options.seed, index) if options.do_sample else hidden
    if draw % 41 == 0:
        return EOS
    # The lesser of two draws favours low tokens, so that drafts are often right.
    return min((draw >> 8) & 7, (draw >> 16) & 7, EOS - 1)


def score(hidden, token):
    return Score(-(mix(hidden, token) % 4096) / 1024)


def candidates(hidden):
    ranked = sorted(range(VOCABULARY), key=lambda token: -score(hidden, token).logprob)
    return [Candidate(token, score(hidden, token).logprob, 0.0, score(hidden, token)) for token in ranked]


class FakeRunner:
    """Some layers. Its cache is in blocks and slots or, if not `paged`, for each sequence."""

    def __init__(
        self,
        shape,
        layers,
        num_blocks=10**6,
        cache_kind=CacheKind.POSITIONS,
        max_rows=None,
        paged=True,
        is_async=False,
        window=0,
        num_window_blocks=10**6,
    ):
        self.shape = shape
        self.layers = layers
        self.max_rows = max_rows
        self.window = window
        self.encoder = [layer for layer in layers if layer < shape.encoder_layers]
        self.decoder = [layer for layer in layers if layer >= shape.encoder_layers]
        recurrent = cache_kind is CacheKind.STATE
        self.paged = paged and not recurrent
        self.in_slots = paged and recurrent
        self.windowed = [bool(window and self.paged and is_windowed(layer)) for layer in self.decoder]

        sizes = {"max_idle_blocks": 12 if num_blocks % 2 else None}
        if recurrent:
            sizes |= {"num_slots": max(1, num_blocks // 5), "slot_bytes": 1024}
        if self.in_slots:
            sizes |= {"num_kept_states": num_blocks % 4}
        if any(self.windowed):
            sizes |= {"window": window, "num_window_blocks": num_window_blocks, "window_block_bytes": 1024}
        self.info = RunnerInfo(
            weight_bytes=0,
            num_blocks=num_blocks,
            block_bytes=1024,
            dtype="float32",
            exact=True,
            cache_kind=cache_kind if self.decoder else CacheKind.NOTHING,
            shares_blocks=paged,
            is_async=is_async,
            **sizes,
        )
        self.progress = 0
        self.last_tokens = {}  # by key
        self.caches = {}  # by key
        self.pool = defaultdict(self._empty_block)  # by block
        self.window_pool = defaultdict(self._empty_block)  # by block
        self.states = defaultdict(list)  # by slot
        self.kept_states = {}  # by place

    def _empty_block(self):
        return [(0,) * len(self.decoder)] * BLOCK_SIZE

    def start(self, spans, rows, finish_previous=lambda: None):
        only_decodes = all(span.stop - span.start == span.samples == 1 for span in spans)
        if not only_decodes and any(span.tokens[span.start] == -1 for span in spans):
            finish_previous()
        if self.max_rows and sum(span.stop - span.start for span in spans) > self.max_rows:
            raise MemoryError("simulated")
        self._check_uses(spans)
        given = None if rows is None else iter(np.ascontiguousarray(rows).view("<i8")[:, 0].tolist())
        outputs = []
        for span in spans:
            tokens = self._tokens_of(span)
            hidden = tokens if given is None else list(islice(given, len(tokens)))
            assert len(hidden) == len(tokens), "too few rows"
            outputs.append(self._forward(span, tokens, hidden))
        self.progress += 1
        if self.layers.stop < len(self.shape.layers):
            return lambda: np.array([[value] for hidden in outputs for value in hidden], "<i8").view(np.uint8)
        samples = [self._sample(span, hidden) for span, hidden in zip(spans, outputs, strict=True)]
        for span, sample in zip(spans, samples, strict=True):
            if sample.tokens:
                self.last_tokens[span.key] = sample.tokens[0]
        return lambda: samples

    def _tokens_of(self, span):
        """A placeholder, -1, stands for the token that this runner last sampled for the sequence."""
        return [self.last_tokens[span.key] if token == -1 else token for token in span.tokens[span.start : span.stop]]

    def _check_uses(self, spans):
        """Real kernels store all of a step's keys first, so no block may stand for two sets of positions in a step."""
        tables = []  # the name of a span's block table, and how far back its layers look
        if any(self.windowed):
            tables.append(("window_blocks", self.window))
        if self.paged and any(span.context.window for span in spans):
            tables.append(("blocks", math.inf))
        for (table, reach), writer, reader in product(tables, spans, spans):
            written = range(writer.start // BLOCK_SIZE, (writer.stop - 1) // BLOCK_SIZE + 1)
            seen = visible(reader.start, max(0, reader.start - reach + 1), reader.context.window)
            read = {at // BLOCK_SIZE for at in (*seen, *range(reader.start, reader.stop))}
            for i, j in product(written, read):
                if i != j:
                    assert getattr(writer, table)[i] != getattr(reader, table)[j], "a block has two uses in one step"

    def _forward(self, span, tokens, hidden):
        prefix = span.context.prompt.encoder_length
        assert span.start >= prefix or (span.start == 0 and span.stop >= prefix), "split an encoder's input"
        inputs = max(0, prefix - span.start)
        for layer in self.encoder:
            hidden = encode_layer(layer, hidden[:inputs]) + [0] * (len(hidden) - inputs)
        if not self.decoder:
            return hidden
        if self.decoder[0] == self.shape.encoder_layers:  # The first decoder layer embeds the tokens.
            if prefix:
                hidden = hidden[:inputs] + tokens[inputs:]
            hidden = [embed(value, span.context.options) for value in hidden]

        past = self._read(span)
        output = []
        for position, value in enumerate(hidden, span.start):
            left, value = decode_position(
                self.decoder, past, value, position < prefix, self.window, span.context.window
            )
            past.append(left)
            output.append(value)
            if self.paged:
                self.pool[span.blocks[position // BLOCK_SIZE]][position % BLOCK_SIZE] = left
            if any(self.windowed):
                block = span.window_blocks[position // BLOCK_SIZE]
                assert block < self.info.num_window_blocks, "over budget"
                self.window_pool[block][position % BLOCK_SIZE] = left
        return output

    def _read(self, span):
        assert len(span.blocks) * BLOCK_SIZE >= span.stop and max(span.blocks) < self.info.num_blocks, "over budget"
        if self.paged:
            past = [slot for block in span.blocks for slot in self.pool[block]][: span.start]
            if any(self.windowed):
                self._read_window(span, past)
            return past
        assert span.slot < (self.info.num_slots or math.inf), "over budget"
        past = self.states[span.slot] if self.in_slots else self.caches.setdefault(span.key, [])
        assert self.info.cache_kind is CacheKind.POSITIONS or span.start in (0, len(past)), "rewound recurrent state"
        del past[span.start :]
        return past

    def _read_window(self, span, past):
        """Put the windowed layers' values into `past`. They come from the other pool."""
        for at in range(max(0, span.start - self.window + 1), span.start):
            recent = self.window_pool[span.window_blocks[at // BLOCK_SIZE]][at % BLOCK_SIZE]
            layers = zip(past[at], recent, self.windowed, strict=True)
            past[at] = tuple(in_window if windowed else in_pool for in_pool, in_window, windowed in layers)

    def _sample(self, span, hidden):
        context = span.context
        options = context.options
        hidden_at = dict(enumerate(hidden, span.start))
        scored = range(span.stop - span.scored, min(span.stop, context.prompt.length - 1))
        prompt_scores = [score(hidden_at[position], span.tokens[position + 1]) for position in scored]
        if span.samples and options.num_beams > 1:
            return Sample(prompt_scores=prompt_scores, candidates=candidates(hidden[-1]))
        tokens = []
        scores = []
        for position in range(span.stop - span.samples, span.stop):
            token = choose(hidden_at[position], options, context.index)
            tokens.append(token)
            if options.logprobs is not None:
                scores.append(score(hidden_at[position], token))
            if position + 1 < span.stop and span.tokens[position + 1] != token:  # The next draft is wrong.
                break
        return Sample(tokens, scores, prompt_scores)

    def fork(self, child, parent, length, copies):
        if self.paged:
            for pool, blocks in zip((self.pool, self.window_pool), copies.blocks, strict=True):
                pool.update({target: list(pool[source]) for source, target in blocks})
        elif self.in_slots:
            source, target = copies.slots
            self.states[target] = list(self.states[source])
        else:
            self.caches[child] = self.caches[parent][:length]

    def keep_state(self, slot, place):
        assert place < self.info.num_kept_states, "over budget"
        self.kept_states[place] = list(self.states[slot])

    def restore_state(self, slot, place):
        self.states[slot] = list(self.kept_states[place])

    def free(self, key):
        self.caches.pop(key, None)

    def agree(self, ready):
        return ready

    def use_threads(self, count):
        pass


def expected(shape, prompt, options, window=0):
    """The right answer, worked out with no stages, batches or faults.

    It returns (tokens, log-probabilities, text, finish reason) for each output, and the prompt's log-probabilities.
    """
    layers = range(shape.encoder_layers, len(shape.layers))
    inputs = list(prompt)
    if shape.encoder_layers:
        for layer in range(shape.encoder_layers):
            inputs = encode_layer(layer, inputs)
        inputs.append(options.decoder_start_token_id)
    past = []
    hiddens = []
    for position, value in enumerate(inputs):
        passes = bool(shape.encoder_layers) and position < len(prompt)
        left, hidden = decode_position(layers, past, embed(value, options), passes, window, options.window)
        past.append(left)
        hiddens.append(hidden)
    after = {(): (past, hiddens[-1])}  # the cache and the last hidden state, by the new tokens so far

    def hidden_after(tokens):
        if tokens not in after:
            past, _ = after[tokens[:-1]]
            left, hidden = decode_position(layers, past, embed(tokens[-1], options), False, window, options.window)
            after[tokens] = [*past, left], hidden
        return after[tokens][1]

    def ends(tokens):
        is_eos = EOS in tokens[-1:] and not options.ignore_eos
        if is_eos or any(stop in decode(tokens) for stop in options.stop):
            return "stop"
        return "length" if len(tokens) >= options.max_new_tokens else None

    if options.num_beams > 1 and options.max_new_tokens:
        search = BeamSearch(options)
        while search.advance([candidates(hidden_after(tuple(beam))) for beam in search.beams], ends):
            pass
        answers = [tuple(tokens) for tokens, *_ in search.best()]
    else:
        answers = [()] * options.num_return_sequences
        for index in range(len(answers)):
            while not ends(answers[index]):
                answers[index] += (choose(hidden_after(answers[index]), options, index),)

    outputs = []
    for tokens in answers:
        logprobs = None
        if options.logprobs is not None:
            logprobs = [score(hidden_after(tokens[:at]), token).logprob for at, token in enumerate(tokens)]
        text = decode(tokens)
        end = min((text.find(stop) for stop in options.stop if stop in text), default=len(text))
        outputs.append((list(tokens), logprobs, text[:end], ends(tokens)))
    if options.prompt_logprobs is None:
        return outputs, None
    prompt_logprobs = [score(hidden, token).logprob for hidden, token in zip(hiddens, prompt[1:], strict=False)]
    return outputs, [None, *prompt_logprobs]
