"""Classes that any rank can import, as it cannot a test module's."""

import types

import torch


class Subclass(torch.Tensor):
    pass


class ParameterSubclass(torch.nn.Parameter):
    pass


class SelfWriting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
        self.register_buffer("rotary", torch.zeros(1 << 20), persistent=False)
        self.register_buffer("packed_weight", torch.ones(1 << 20))
        self.register_buffer("bias_again", self.linear.bias.detach())
        self.first_rows = self.rotary[:8]
        self.calls = [types.SimpleNamespace(count=torch.zeros(()))]

    def forward(self, x):
        self.rotary[:4].add_(1)
        self.calls[0].count.add_(1)
        return self.norm(self.linear(x))


SETTING = "as imported"


def reader_of_setting():
    return lambda: SETTING
