"""A small network that is no transformer, with a skip connection and an output changed in place."""

import torch
from torch import nn


class Residual(nn.Module):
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
