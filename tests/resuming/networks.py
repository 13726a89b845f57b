"""Small networks that are not transformers' models."""

import torch
from torch import nn
from transformers.cache_utils import DynamicLayer


class Residual(nn.Module):
    """It has a skip connection, and changes an output in place."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(inplace=True))
        self.scale = 0.5

    def forward(self, x):
        y = self.body(x)
        y += self.scale * x
        return y


def network():
    return nn.Sequential(Residual(), Residual(), Residual(), nn.Flatten()).eval()


def work(model, value=1.0):
    return model(torch.linspace(0, value, 32).view(1, 2, 4, 4))


LAST = ("2.body.1", 0)
REST = ["", "2", "2.body", "2.body.1", "2.body.2", "3"]


class Decoder(nn.Module):
    """Keeps a KV cache, with values of another type and width than the keys. Its arithmetic is exact on any CPU."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(torch.arange(64.0).view(8, 8) % 11)
        self.head = nn.Identity()

    def forward(self, tokens, layers):
        states = self.embedding(tokens).unflatten(-1, (2, 4)).transpose(1, 2).contiguous()
        for layer in layers:
            keys, values = layer.update(states, states[..., :3].to(torch.int8))
            states = (states + keys.sum(-2, keepdim=True) + values.sum()) % 101
        return self.head(states)


def decode(model, steps=6, between=lambda step, layers: None):
    layers = [DynamicLayer(), DynamicLayer()]
    outputs = []
    for step in range(steps):
        between(step, layers)
        length = 2 if step % 3 == 0 else 1
        tokens = torch.tensor([[step, 1], [2, step]])[:, :length] % 8
        outputs.append(model(tokens, layers))
    return outputs, layers
