"""A model made of hashes. Like a real one, it turns any wrong cache or input into other tokens and no error."""

import math
from collections import defaultdict
from itertools import product

import numpy as np

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.planning.shape import LayerShape, ModelShape
from rayresume.core.request import Score
from rayresume.core.runner import CacheKind, Candidate, RunnerInfo, Sample
from rayresume.core.search.beams import BeamSearch

VOCABULARY, POISON, EOS = 8, 8, 7  # no model chooses the poison token
# Tokens 4 and 5 are halves of one character.
LETTERS = [b"a", b"b", b" ", b"cd", b"\xc3", b"\xa9", b"e", b"", b"!"]


def decode(tokens):
    return b"".join(LETTERS[token] for token in tokens).decode(errors="replace")


def is_windowed(layer):
    return layer != 1


def shape(layers=4, encoder_layers=0, max_length=4096):
    return ModelShape(
        "fake", (LayerShape(1, 1, 1),) * layers, 0, 0, False, 2, POISON + 1, max_length, "float32", 4, encoder_layers
    )


def mix(*values):
    return hash(values) & (2**63 - 1)  # of integers, so the same in every process


def embed(value, options):
    """A salt changes the values here, as an adapter would, so that a hit across salts shows."""
    return mix(value, len(options.cache_salt)) if options.cache_salt else value


def encode_layer(layer, hidden):
    whole = mix(layer, *hidden)
    return [mix(value, whole) for value in hidden]


def visible(position, oldest, asked):
    """The earlier positions from `oldest` on that are within a request's window."""
    return [at for at in range(oldest, position) if not asked or at < asked.sink or at > position - asked.recent]


def decode_position(layers, past, hidden, passes, window=0, asked=None):
    """One position through some layers, given what each earlier one left in them: what it leaves, and its output.

    An encoder's output `passes` unchanged.
    """
    left, columns = [], list(zip(*past, strict=True)) or [()] * len(layers)
    for layer, column in zip(layers, columns, strict=True):
        oldest = max(0, len(column) - window + 1) if window and is_windowed(layer) else 0
        seen = [column[at] for at in visible(len(column), oldest, asked)] if asked else column[oldest:]
        left.append(mix(layer, hidden, *seen))
        hidden = hidden if passes else mix(hidden, left[-1])
    return tuple(left), hidden


def choose(hidden, options, index):
    draw = mix(hidden, options.seed, index) if options.do_sample else hidden
    return EOS if draw % 41 == 0 else min(draw >> 8 & 7, draw >> 16 & 7, EOS - 1)  # lopsided, so that drafts hit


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
        self.shape, self.layers, self.max_rows = shape, layers, max_rows
        self.encoder = [layer for layer in layers if layer < shape.encoder_layers]
        self.decoder = [layer for layer in layers if layer >= shape.encoder_layers]
        cache_kind, recurrent = cache_kind if self.decoder else CacheKind.NOTHING, cache_kind is CacheKind.STATE
        self.paged, self.in_slots = paged and not recurrent, paged and recurrent
        slots = {"num_slots": max(1, num_blocks // 5), "slot_bytes": 1024} if recurrent else {}
        self.window, self.windowed = window, [bool(window and self.paged and is_windowed(at)) for at in self.decoder]
        windows = {"window": window, "num_window_blocks": num_window_blocks, "window_block_bytes": 1024}
        sizes = slots | (windows if any(self.windowed) else {}) | {"max_idle_blocks": 12 if num_blocks % 2 else None}
        self.info = RunnerInfo(
            0, num_blocks, 1024, "float32", True, cache_kind, shares_blocks=paged, is_async=is_async, **sizes
        )
        self.progress = 0
        self.caches, self.last_tokens = {}, {}  # by key
        self.pool = defaultdict(lambda: [(0,) * len(self.decoder)] * BLOCK_SIZE)  # by block
        self.window_pool = defaultdict(self.pool.default_factory)
        self.states = defaultdict(list)  # by slot

    def takes_placeholders(self, spans):
        return all(span.stop - span.start == span.samples == 1 for span in spans)

    def start(self, spans, rows):
        if self.max_rows and sum(span.stop - span.start for span in spans) > self.max_rows:
            raise MemoryError("simulated")
        self._check_uses(spans)
        given, outputs = iter(() if rows is None else np.ascontiguousarray(rows).view("<i8")[:, 0].tolist()), []
        for span in spans:
            tokens = [self.last_tokens[span.key] if t == -1 else t for t in span.tokens[span.start : span.stop]]
            outputs.append(self._forward(span, tokens, tokens if rows is None else [next(given) for _ in tokens]))
        self.progress += 1
        if self.layers.stop < len(self.shape.layers):
            return lambda: np.array([[value] for hidden in outputs for value in hidden], "<i8").view(np.uint8)
        samples = [self._sample(span, hidden) for span, hidden in zip(spans, outputs, strict=True)]
        self.last_tokens |= {span.key: each.tokens[0] for span, each in zip(spans, samples, strict=True) if each.tokens}
        return lambda: samples

    def _check_uses(self, spans):
        """Real kernels store all of a step's keys first. So a block must not be read for one span, and be another's."""
        pools = [("window_blocks", self.window)] * any(self.windowed)
        pools += [("blocks", math.inf)] * (self.paged and any(span.context.window for span in spans))
        for (name, reach), span, other in product(pools, spans, spans):
            written = range(span.start // BLOCK_SIZE, (span.stop - 1) // BLOCK_SIZE + 1)
            seen = visible(other.start, max(0, other.start - reach + 1), other.context.window)
            read = {at // BLOCK_SIZE for at in (*seen, *range(other.start, other.stop))}
            clashes = (i != j and getattr(span, name)[i] == getattr(other, name)[j] for i in written for j in read)
            assert not any(clashes), "a block has two uses in one step"

    def _forward(self, span, tokens, hidden):
        prefix = span.context.prefix if self.shape.encoder_layers else 0
        assert span.start >= prefix or (span.start == 0 and span.stop >= prefix), "split an encoder's input"
        inputs = max(0, prefix - span.start)
        for layer in self.encoder:
            hidden = encode_layer(layer, hidden[:inputs]) + [0] * (len(hidden) - inputs)
        if not self.decoder:
            return hidden
        if prefix and self.decoder[0] == self.shape.encoder_layers:
            hidden = hidden[:inputs] + tokens[inputs:]

        if self.decoder[0] == self.shape.encoder_layers:
            hidden = [embed(value, span.context.options) for value in hidden]

        past, output = self._read(span), []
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
            for at in range(max(0, span.start - self.window + 1), span.start) if any(self.windowed) else ():
                recent = self.window_pool[span.window_blocks[at // BLOCK_SIZE]][at % BLOCK_SIZE]
                past[at] = tuple(
                    pair[windowed] for *pair, windowed in zip(past[at], recent, self.windowed, strict=True)
                )
            return past
        assert span.slot < (self.info.num_slots or math.inf), "over budget"
        past = self.states[span.slot] if self.in_slots else self.caches.setdefault(span.key, [])
        assert self.info.cache_kind is CacheKind.POSITIONS or span.start in (0, len(past)), "rewound recurrent state"
        del past[span.start :]
        return past

    def _sample(self, span, hidden):
        context, options = span.context, span.context.options
        at = lambda position: hidden[position - span.start]  # noqa: E731
        scored = range(span.stop - span.scored, min(span.stop, context.prompt_length - 1))
        prompt_scores = [score(at(position), span.tokens[position + 1]) for position in scored]
        if span.samples and options.num_beams > 1:
            return Sample(prompt_scores=prompt_scores, candidates=candidates(hidden[-1]))
        tokens, scores = [], []
        for position in range(span.stop - span.samples, span.stop):
            tokens.append(choose(at(position), options, context.index))
            scores += [score(at(position), tokens[-1])] * (options.logprobs is not None)
            if position + 1 < span.stop and span.tokens[position + 1] != tokens[-1]:
                break
        return Sample(tokens, scores, prompt_scores)

    def fork(self, child, parent, length, copies):
        if self.paged:
            for pool, blocks in zip((self.pool, self.window_pool), copies.blocks, strict=True):
                pool.update({target: list(pool[source]) for source, target in blocks})
        elif self.in_slots:
            self.states[copies.slots[1]] = list(self.states[copies.slots[0]])
        else:
            self.caches[child] = self.caches[parent][:length]

    def free(self, key):
        self.caches.pop(key, None)

    def agree(self, ready):
        return ready

    def use_threads(self, count):
        pass


def expected(shape, prompt, options, window=0):
    """The tokens, log-probabilities and text of each output, and the prompt's: with no stages, batches or faults."""
    layers, encoded = range(shape.encoder_layers, len(shape.layers)), list(prompt)
    for layer in range(shape.encoder_layers):
        encoded = encode_layer(layer, encoded)
    past, hiddens = [], []
    for position, value in enumerate([*encoded, options.decoder_start_token_id] if shape.encoder_layers else prompt):
        passes = bool(shape.encoder_layers) and position < len(prompt)
        left, hidden = decode_position(layers, past, embed(value, options), passes, window, options.window)
        past.append(left)
        hiddens.append(hidden)
    after = {(): (past, hiddens[-1])}

    def hidden_after(tokens):
        if tokens not in after:
            past = after[tokens[:-1]][0]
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
        logprobs = [score(hidden_after(tokens[:at]), token).logprob for at, token in enumerate(tokens)]
        text = decode(tokens)
        text = text[: min((text.find(stop) for stop in options.stop if stop in text), default=len(text))]
        outputs.append((list(tokens), None if options.logprobs is None else logprobs, text, ends(tokens)))
    scored = [None, *(score(hidden, token).logprob for hidden, token in zip(hiddens, prompt[1:], strict=False))]
    return outputs, None if options.prompt_logprobs is None else scored
