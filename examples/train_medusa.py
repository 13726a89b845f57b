"""Train Medusa heads for a small chat model on its own output: `python examples/train_medusa.py ./heads`.

The model writes questions and answers them. Each head then learns to tell, from the hidden state that chose one token of
an answer, a later token. The heads know only the commonest tokens, as reading a whole vocabulary would cost more time
than the rare ones save. They are saved in vLLM's layout, which has room for that.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import rayresume

HEADS, BLOCKS, TOKENS = 3, 2, 4096
EPOCHS, BATCH, RATE, DROPOUT = 4, 512, 2e-3, 0.1


def conversations(model, count):
    """Given a chat that stops where the user's words would begin, a model makes some up."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    opening = tokenizer.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False).partition("\0")[0]
    opening = tokenizer.encode(opening, add_special_tokens=False)
    with rayresume.Pipeline(model) as pipe:
        asked = pipe.generate([opening] * count, temperature=1.0, top_k=100, seed=0, max_new_tokens=32)
        questions = dict.fromkeys(result.text for result in asked if result.finish_reason == "stop")
        chats = [[{"role": "user", "content": question}] for question in questions]
        return pipe.generate(chats, temperature=0, max_new_tokens=128)


@torch.no_grad()
def hidden_states(model, results):
    """For each answer, the states that chose its tokens."""
    for first in range(0, len(results), 8):
        batch = results[first : first + 8]
        texts = [torch.tensor(result.prompt_token_ids + result.token_ids) for result in batch]
        ids = nn.utils.rnn.pad_sequence(texts, batch_first=True).to(model.device)
        for result, states in zip(batch, model.base_model(ids, use_cache=False).last_hidden_state, strict=True):
            yield states[len(result.prompt_token_ids) - 1 :][: len(result.token_ids)]


class Head(nn.Module):
    def __init__(self, output):
        """It starts as the model's own head, made less sure of itself."""
        super().__init__()
        width = output.shape[1]
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(BLOCKS))
        for parameter in self.layers.parameters():
            nn.init.zeros_(parameter)
        self.output = nn.Parameter(0.3 * output.float())

    def forward(self, hidden):
        hidden = functional.dropout(hidden, DROPOUT, self.training)
        for layer in self.layers:
            hidden = hidden + functional.dropout(functional.silu(layer(hidden)), DROPOUT, self.training)
        return functional.linear(hidden, self.output)


def train(head, states, labels):
    optimizer = torch.optim.AdamW(head.parameters(), RATE, weight_decay=0.1, fused=True)
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(states)).split(BATCH)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=len(batches), pct_start=0.1)
    for batch in batches:
        with torch.autocast(states.device.type, torch.bfloat16):
            loss = functional.cross_entropy(head(states[batch]), labels[batch], ignore_index=-1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=2200, help="to ask for. Those that run long are dropped.")
    arguments, began = parser.parse_args(), time.monotonic()
    torch.manual_seed(0)

    results = conversations(arguments.model, arguments.questions)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
    states = list(hidden_states(model, results))
    answers = [torch.tensor(result.token_ids, device=device) for result in results]
    print(f"{sum(map(len, answers)):,} tokens in {len(answers):,} answers, after {time.monotonic() - began:.0f} s")

    output = model.get_output_embeddings().weight.detach()
    token_map = torch.cat(answers).bincount(minlength=len(output)).topk(min(TOKENS, len(output))).indices
    label_of = torch.full((len(output),), -1, device=device)
    label_of[token_map] = torch.arange(len(token_map), device=device)
    tensors = {}
    for index in range(HEADS):
        head, ahead = Head(output[token_map]).to(device), index + 1
        labels = label_of[torch.cat([answer[ahead:] for answer in answers])]
        train(head, torch.cat([each[:-ahead] for each in states]), labels)
        tensors |= head.layers.state_dict(prefix=f"blocks.{index}.layers.") | {f"lm_heads.{index}.weight": head.output}
        print(f"Head {index} is trained, after {time.monotonic() - began:.0f} s")

    arguments.folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.detach().bfloat16() for name, tensor in tensors.items()} | {"token_map": token_map}
    save_file(tensors, arguments.folder / "model.safetensors")
    config = {"model_type": "medusa", "num_heads": HEADS, "num_hidden_layers": BLOCKS, "medusa_fc_bias": True}
    config |= {"hidden_size": output.shape[1], "vocab_size": len(output), "truncated_vocab_size": len(token_map)}
    (arguments.folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
