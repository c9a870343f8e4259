"""The users' classes that the stored files name. Never change them."""

import torch
import torch.nn.functional as F
from torch import nn

from modelkit import ModelOutput


class Prediction(ModelOutput):
    logits: torch.Tensor
    names: list[str] | None = None


class Block(nn.Module):
    """Has a norm before its layer, and one on the residual path."""

    def __init__(self, norm):
        super().__init__()
        self.before, self.layer, self.after = norm(8), nn.Linear(8, 8), norm(8)

    def forward(self, x):
        return self.after(x + self.layer(self.before(x)))


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(F.layer_norm(x, (8,)))


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.RMSNorm(8))
        self.blocks = nn.Sequential(Block(nn.LayerNorm), Block(nn.RMSNorm))
        self.head = Head(8, 3)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


class Exported(Blocks):
    def forward(self, x):
        return Prediction(logits=super().forward(x))


class Mixture(nn.Module):
    """`cast` keeps a module, a parameter and a table of it, beside a recurrent layer."""

    def __init__(self):
        super().__init__()
        self.stem, self.rnn = nn.Linear(8, 8), nn.GRU(8, 8)
        self.wide = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
        self.gain = nn.Parameter(torch.rand(8))
        self.register_buffer("inv_freq", 1e4 ** -torch.linspace(0, 1, 8))

    def forward(self, x):
        x = self.wide(self.stem(x)) * self.gain + self.inv_freq.sin()
        return self.rnn(x)[0]
