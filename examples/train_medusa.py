"""Train Medusa heads for a small chat model on its own output: `python examples/train_medusa.py ./heads`.

The model writes questions and answers them. Each head then learns to tell, from the hidden state that chose one token,
what the model will think of a later one. The heads share one output matrix, of the commonest tokens only: reading a
whole vocabulary for each would cost more time than it saves.

Unlike Medusa's, a head here is also told the token before the one that it guesses, and goes on from the state of the
head before it. That makes it right more often. With `--independent` they are plain Medusa heads, in vLLM's layout.
"""

import argparse
import json
import time
from itertools import cycle, islice
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import rayresume

HEADS, BLOCKS, TOKENS = 3, 2, 6144
EPOCHS, BATCH, RATE, DROPOUT, TEMPERATURE = 4, 512, 2e-3, 0.1, 0.7
FIRST_WORDS = "What Why How Who When Where Which Is Should Can Write Explain Describe Compare List Tell Give Suggest "
FIRST_WORDS += "Create Summarize Help I"


def conversations(model, count):
    """Given a chat that stops after the user's first word, a model makes up the rest of the question."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    opening = tokenizer.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False).partition("\0")[0]
    words = list(islice(cycle(FIRST_WORDS.split()), count))
    with rayresume.Pipeline(model) as pipe:
        prompts = [tokenizer.encode(opening + word, add_special_tokens=False) for word in words]
        asked = pipe.generate(prompts, temperature=1.0, top_k=200, seed=0, max_new_tokens=24, stop=[".", "?", "\n"])
        ended = [
            (word, each.token_ids) for word, each in zip(words, asked, strict=True) if each.finish_reason == "stop"
        ]
        questions = dict.fromkeys(word + tokenizer.decode(rest, skip_special_tokens=True) for word, rest in ended)
        chats = [[{"role": "user", "content": question}] for question in questions]
        return pipe.generate(chats, temperature=0, max_new_tokens=112)


@torch.no_grad()
def hidden_states(model, results):
    """For each answer, the states that chose its tokens."""
    for first in range(0, len(results), 8):
        batch = results[first : first + 8]
        texts = [torch.tensor(result.prompt_token_ids + result.token_ids) for result in batch]
        ids = nn.utils.rnn.pad_sequence(texts, batch_first=True).to(model.device)
        for result, states in zip(batch, model.base_model(ids, use_cache=False).last_hidden_state, strict=True):
            yield states[len(result.prompt_token_ids) - 1 :][: len(result.token_ids)]


class Blocks(nn.Module):
    """One head's residual blocks. They start by changing nothing."""

    def __init__(self, width, independent):
        super().__init__()
        self.embedding = None if independent else nn.Linear(width, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(BLOCKS))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden, embedded):
        hidden = functional.dropout(hidden, DROPOUT) + (self.embedding(embedded) if self.embedding else 0)
        for layer in self.layers:
            hidden = hidden + functional.dropout(functional.silu(layer(hidden)), DROPOUT)
        return hidden


def train(answers, embedded, output, independent):
    """`answers` are hidden states, `embedded` the tokens that they chose, and `output` the model's own head."""
    heads = nn.Module()
    heads.blocks = nn.ModuleList(Blocks(output.shape[1], independent) for _ in range(HEADS))
    heads.lm_head = nn.Linear(*output.shape[::-1], bias=False)
    heads.lm_head.weight.data = 0.3 * output.float()  # less sure of itself
    heads.to(output.device)

    mean, spread = embedded.mean(0), embedded.std(0).mean()
    states, embedded = torch.cat(answers), (embedded - mean) / spread
    remaining = torch.cat([torch.arange(len(answer)).flip(0) for answer in answers])
    usable = (remaining >= HEADS).nonzero()[:, 0]
    batches = [batch for _ in range(EPOCHS) for batch in usable[torch.randperm(len(usable))].split(BATCH)]
    optimizer = torch.optim.AdamW(heads.parameters(), RATE, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=len(batches), pct_start=0.1)
    for batch in batches:
        hidden, loss = states[batch], 0
        with torch.autocast(output.device.type, torch.bfloat16):
            for ahead, blocks in enumerate(heads.blocks, 1):
                hidden = blocks(states[batch] if independent else hidden, embedded[batch + ahead - 1])
                target = (states[batch + ahead] @ output.T / TEMPERATURE).float().softmax(-1)
                # A later guess counts only if the earlier ones were right.
                loss += functional.cross_entropy(heads.lm_head(hidden), target) / ahead
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    for linear in [] if independent else [blocks.embedding for blocks in heads.blocks]:  # for embeddings as they are
        linear.weight.data /= spread
        linear.bias.data -= linear.weight.data @ mean.float()
    return heads.bfloat16().state_dict()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=2400, help="to ask for. Those that run long are dropped.")
    parser.add_argument("--independent", action="store_true")
    arguments, began = parser.parse_args(), time.monotonic()
    torch.manual_seed(0)

    results = conversations(arguments.model, arguments.questions)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
    states = list(hidden_states(model, results))
    tokens = torch.tensor([token for result in results for token in result.token_ids], device=device)
    print(f"{len(tokens):,} tokens in {len(results):,} answers, after {time.monotonic() - began:.0f} s", flush=True)

    output = model.get_output_embeddings().weight.detach()
    token_map = tokens.bincount(minlength=len(output)).topk(min(TOKENS, len(output))).indices
    embedded = model.get_input_embeddings()(tokens).detach()
    tensors = train(states, embedded, output[token_map], arguments.independent) | {"token_map": token_map}

    arguments.folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, arguments.folder / "model.safetensors")
    config = {"model_type": "medusa" if arguments.independent else "chained_medusa"}
    config |= {"num_heads": HEADS, "num_hidden_layers": BLOCKS, "medusa_fc_bias": True}
    config |= {"hidden_size": output.shape[1], "vocab_size": len(output)}
    config |= {"original_lm_head": True, "truncated_vocab_size": len(token_map)}
    (arguments.folder / "config.json").write_text(json.dumps(config, indent=2))
    print(f"Saved in {arguments.folder}, after {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
