"""Training a policy's network in standardized units, while the policy itself stays a plain one in the env's units."""

import copy
from typing import NamedTuple, Self

import torch as th
from sb3_contrib.common.torch_layers import BatchRenorm
from torch import nn


class Affine(NamedTuple):
    """The map from a standardized ``z`` to ``z * scale + mean``."""

    mean: th.Tensor
    scale: th.Tensor

    def standardize(self, values: th.Tensor) -> th.Tensor:
        return (values - self.mean) / self.scale

    def divide(self, other: Self) -> Affine:
        """:return: the map from values that this one standardized to those that ``other`` did"""
        return Affine(other.standardize(self.mean), self.scale / other.scale)

    def invert(self) -> Affine:
        return Affine(-self.mean / self.scale, 1 / self.scale)


class NetworkCopy(nn.Module):
    """
    A trainable copy of some layers of a policy. Both of its scalings are folded into the weights when it is written back.

    :param original: the policy's layers
    :param input_indices: the features of a state that the layers read, in their order
    :param input_scaling: standardizes those features. It may be replaced between updates.
    :param output_scaling: from the copy's outputs to the original's
    :param n_averaged: ``forward`` splits the outputs into this many equal parts, such as quantiles, and averages them
    """

    input_indices: th.Tensor

    def __init__(
        self, original: nn.Sequential, input_indices: th.Tensor, input_scaling: Affine, output_scaling: Affine, n_averaged: int
    ) -> None:
        super().__init__()
        # Batch normalization keeps its statistics
        self.layers = copy.deepcopy(original).eval()
        self.register_buffer("input_indices", input_indices, persistent=False)
        self.input_scaling, self.output_scaling = input_scaling, output_scaling
        self.n_averaged = n_averaged

    def _compute_inputs(self, states: th.Tensor) -> th.Tensor:
        return self.input_scaling.standardize(states.index_select(-1, self.input_indices))

    def compute_outputs(self, states: th.Tensor) -> th.Tensor:
        inputs = self._compute_inputs(states)
        return self.layers(inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])

    def forward(self, states: th.Tensor) -> th.Tensor:
        outputs = self.compute_outputs(states)
        return outputs if self.n_averaged == 1 else outputs.unflatten(-1, (self.n_averaged, -1)).mean(dim=-2)

    def read(self, original: nn.Sequential, normalization: Affine) -> None:
        """Compute what the original does. :param normalization: what standardizes the original's inputs"""
        self.layers.load_state_dict(original.state_dict())
        _fold_scalings(self.layers, self.input_scaling.divide(normalization).invert(), self.output_scaling.invert())

    def write(self, original: nn.Sequential, normalization: Affine) -> None:
        """The inverse of ``read``."""
        folded = copy.deepcopy(self.layers)
        _fold_scalings(folded, self.input_scaling.divide(normalization), self.output_scaling)
        original.load_state_dict(folded.state_dict())

    @th.no_grad()
    def calibrate_batch_normalization(self, states: th.Tensor) -> None:
        """Give each BatchRenorm the statistics of these states, with the same outputs. CrossQ trains on batch statistics."""
        inputs = self._compute_inputs(states)
        for layer in self.layers:
            outputs = layer(inputs)
            if isinstance(layer, BatchRenorm):
                variance, mean = th.var_mean(inputs, dim=0)
                layer.scale.mul_(((variance + layer.eps) / (layer.get_buffer("ra_var") + layer.eps)).sqrt())
                layer.bias.copy_(outputs.mean(dim=0))
                layer.ra_mean, layer.ra_var = mean, variance
            inputs = outputs


@th.no_grad()
def _fold_scalings(layers: nn.Sequential, inputs: Affine, outputs: Affine) -> None:
    """Make the layers standardize their inputs and rescale their outputs. Custom extractors have no scaling to fold."""
    first = layers[0]
    if isinstance(first, nn.Linear):
        first.weight.div_(inputs.scale)
        first.bias.sub_(first.weight @ inputs.mean)
    elif isinstance(first, BatchRenorm):
        first.get_buffer("ra_mean").mul_(inputs.scale).add_(inputs.mean)
        variance = first.get_buffer("ra_var") + first.eps
        first.get_buffer("ra_var").mul_(inputs.scale.square())
        first.scale.mul_(((first.get_buffer("ra_var") + first.eps) / variance).sqrt() / inputs.scale)
    last = next(layer for layer in reversed(layers) if isinstance(layer, nn.Linear))
    last.weight.mul_(outputs.scale.reshape(-1, 1))
    last.bias.mul_(outputs.scale).add_(outputs.mean)
