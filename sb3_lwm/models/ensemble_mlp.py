from collections.abc import Sequence
from itertools import pairwise

import torch as th
from torch import nn
from torch.nn import functional as F


class EnsembleMLP(nn.Module):
    """
    Independent MLPs of one shape, evaluated with one batched matrix product per layer.

    :param n_members: number of networks
    :param sizes: of the input, each hidden layer and the output
    :param layer_norm: use LayerNorm and ReLU between layers, instead of SiLU
    """

    def __init__(self, n_members: int, sizes: Sequence[int], layer_norm: bool = False) -> None:
        super().__init__()
        self.n_members = n_members
        self.layer_norm = layer_norm
        self.weights = nn.ParameterList(th.randn(n_members, rows, columns) / rows**0.5 for rows, columns in pairwise(sizes))
        self.biases = nn.ParameterList(th.zeros(n_members, 1, size) for size in sizes[1:])
        self.weights[-1].data.mul_(0.1)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        """:param inputs: (n_members, batch, features)"""
        *hidden_layers, (last_weight, last_bias) = zip(self.weights.parameters(), self.biases.parameters(), strict=True)
        for weight, bias in hidden_layers:
            inputs = th.baddbmm(bias, inputs, weight)
            inputs = F.layer_norm(inputs, inputs.shape[-1:]).relu_() if self.layer_norm else F.silu(inputs)
        return th.baddbmm(last_bias, inputs, last_weight)

    def forward_all(self, inputs: th.Tensor) -> th.Tensor:
        """:return: every member's output for the same (..., features) inputs, as (n_members, ..., outputs)"""
        return self(inputs.flatten(0, -2).expand(self.n_members, -1, -1)).unflatten(1, inputs.shape[:-1])
