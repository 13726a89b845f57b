"""A model made of hashes. Like a real one, it turns any wrong cache or input into other tokens and no error."""

import numpy as np

from rayresume.core.beams import BeamSearch
from rayresume.core.request import Score
from rayresume.core.runner import BLOCK_SIZE, CacheKind, Candidate, RunnerInfo, Sample
from rayresume.core.shape import LayerShape, ModelShape

VOCABULARY, POISON, EOS = 8, 8, 7  # no model chooses the poison token
# Tokens 4 and 5 are halves of one character.
LETTERS = [b"a", b"b", b" ", b"cd", b"\xc3", b"\xa9", b"e", b"", b"!"]


def decode(tokens):
    return b"".join(LETTERS[token] for token in tokens).decode(errors="replace")


def shape(layers=4, encoder_layers=0, max_length=4096):
    return ModelShape(
        "fake", (LayerShape(1, 1, 1),) * layers, 0, 0, False, 2, POISON + 1, max_length, "float32", 4, encoder_layers
    )


def mix(*values):
    return hash(values) & (2**63 - 1)  # of integers, so the same in every process


def encode_layer(layer, hidden):
    whole = mix(layer, *hidden)
    return [mix(value, whole) for value in hidden]


def decode_position(layers, state, hidden, passes):
    """One position through some layers: their new state, and its output. An encoder's output `passes` unchanged."""
    new = []
    for layer, remembered in zip(layers, state, strict=True):
        new.append(mix(layer, remembered, hidden))
        hidden = hidden if passes else mix(hidden, new[-1])
    return new, hidden


def choose(hidden, options, index):
    draw = mix(hidden, options.seed, index) if options.do_sample else hidden
    return EOS if draw % 41 == 0 else min(draw >> 8 & 7, draw >> 16 & 7, EOS - 1)  # lopsided, so that drafts hit


def score(hidden, token):
    return Score(-(mix(hidden, token) % 4096) / 1024)


def candidates(hidden):
    ranked = sorted(range(VOCABULARY), key=lambda token: -score(hidden, token).logprob)
    return [Candidate(token, score(hidden, token).logprob, 0.0, score(hidden, token)) for token in ranked]


class FakeRunner:
    """Some layers, with pages that are shared by forks and copied on write."""

    def __init__(self, shape, layers, pages=10**6, memory=CacheKind.POSITIONS, max_rows=None):
        self.shape, self.layers, self.max_rows = shape, layers, max_rows
        self.encoder = [layer for layer in layers if layer < shape.encoder_layers]
        self.decoder = [layer for layer in layers if layer >= shape.encoder_layers]
        self.info = RunnerInfo(0, pages, "float32", True, memory if self.decoder else CacheKind.NOTHING)
        self.progress = 0
        self.states, self.pages = {}, {}  # by key: each position's state; a token object for each page

    def run(self, spans, rows):
        if self.max_rows and sum(span.stop - span.start for span in spans) > self.max_rows:
            raise MemoryError("simulated")
        given, outputs = iter(() if rows is None else np.ascontiguousarray(rows).view("<i8")[:, 0].tolist()), []
        for span in spans:
            tokens = span.tokens[span.start : span.stop]
            outputs.append(self._forward(span, tokens if rows is None else [next(given) for _ in tokens]))
        if sum(map(len, self.pages.values())) > self.info.pages:
            assert len(set().union(*self.pages.values())) <= self.info.pages, "over the KV budget"
        self.progress += 1
        if self.layers.stop == len(self.shape.layers):
            return [self._sample(span, hidden) for span, hidden in zip(spans, outputs, strict=True)]
        return np.array([[value] for hidden in outputs for value in hidden], "<i8").view(np.uint8)

    def _forward(self, span, hidden):
        prefix = span.context.prefix if self.shape.encoder_layers else 0
        assert span.start >= prefix or (span.start == 0 and span.stop >= prefix), "split an encoder's input"
        inputs = max(0, prefix - span.start)
        for layer in self.encoder:
            hidden = encode_layer(layer, hidden[:inputs]) + [0] * (len(hidden) - inputs)
        if not self.decoder:
            return hidden
        if prefix and self.decoder[0] == self.shape.encoder_layers:
            hidden = hidden[:inputs] + span.tokens[span.start + inputs : span.stop]

        states = self.states.setdefault(span.key, [])
        assert self.info.memory is CacheKind.POSITIONS or span.start in (0, len(states)), "rewound recurrent state"
        del states[span.start :]
        self._write_pages(span)
        output = []
        for position, value in enumerate(hidden, span.start):
            last = states[-1] if states else [0] * len(self.decoder)
            state, value = decode_position(self.decoder, last, value, position < prefix)
            states.append(state)
            output.append(value)
        return output

    def _write_pages(self, span):
        kept = self.pages.get(span.key, [])[: span.start // BLOCK_SIZE]
        self.pages[span.key] = kept + [object() for _ in range(len(kept), -(-span.stop // BLOCK_SIZE))]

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

    def fork(self, child, parent, length):
        self.states[child] = self.states[parent][:length]
        self.pages[child] = self.pages[parent][: -(-length // BLOCK_SIZE)]

    def free(self, key):
        self.states.pop(key, None)
        self.pages.pop(key, None)

    def agree(self, ready):
        return ready

    def use_threads(self, count):
        pass


def expected(shape, prompt, options):
    """The tokens, log-probabilities and text of each output, and the prompt's: with no stages, batches or faults."""
    layers, encoded = range(shape.encoder_layers, len(shape.layers)), list(prompt)
    for layer in range(shape.encoder_layers):
        encoded = encode_layer(layer, encoded)
    state, hiddens = [0] * len(layers), []
    for position, value in enumerate([*encoded, options.decoder_start_token_id] if shape.encoder_layers else prompt):
        state, hidden = decode_position(layers, state, value, bool(shape.encoder_layers) and position < len(prompt))
        hiddens.append(hidden)
    after = {(): (state, hiddens[-1])}

    def hidden_after(tokens):
        if tokens not in after:
            after[tokens] = decode_position(layers, after[tokens[:-1]][0], tokens[-1], False)
        return after[tokens][1]

    def ends(tokens):
        if tokens and (tokens[-1] == EOS or any(stop in decode(tokens) for stop in options.stop)):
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
