"""The policy as imagination trains it: a network on the model's states, and a distribution around its outputs."""

import torch as th
from torch import nn
from torch.nn import functional as F


class GaussianActor(nn.Module):
    """
    Continuous actions from -1 to 1, with noise of a fixed size.

    :param network: from states to the mean, before any squashing
    :param squash: whether tanh bounds the mean; otherwise actions are only clipped
    """

    def __init__(self, network: nn.Module, std: float, squash: bool) -> None:
        super().__init__()
        self.network = network
        self.std = std
        self.squash = squash

    def _compute_means(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.tanh() if self.squash else outputs

    def sample(self, states: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """:return: differentiable actions, and the network's outputs"""
        outputs = self.network(states)
        means = self._compute_means(outputs)
        return means.add(th.randn_like(means), alpha=self.std).clamp(-1, 1), outputs

    def compute_saturation(self, outputs: th.Tensor) -> th.Tensor:
        """:return: the squared distance beyond the range in which clipping or tanh passes a gradient"""
        return (outputs.abs() - (2 if self.squash else 1)).relu().square()

    def compute_power(self, outputs: th.Tensor) -> th.Tensor:
        """:return: the square of each mean, which grows faster once it saturates"""
        return self._compute_means(outputs).square() + 4 * self.compute_saturation(outputs)


class CategoricalActor(nn.Module):
    """
    One or more independent choices. An action is the concatenation of their one-hots.

    :param network: from states to the logits of all choices
    :param sizes: the number of values of each choice
    :param is_binary: whether the model reads each choice as one bit, as of a MultiBinary space
    :param has_masks: whether each state ends with its action mask
    """

    def __init__(self, network: nn.Module, sizes: list[int], is_binary: bool, has_masks: bool) -> None:
        super().__init__()
        self.network = network
        self.sizes = sizes
        self.is_binary = is_binary
        self.has_masks = has_masks

    def apply_masks(self, scores: th.Tensor, states: th.Tensor) -> th.Tensor:
        return scores.masked_fill(states[..., -sum(self.sizes) :] < 0.5, -1e9) if self.has_masks else scores

    def compute_log_softmax(self, scores: th.Tensor) -> th.Tensor:
        return th.cat([part.log_softmax(dim=-1) for part in scores.split(self.sizes, dim=-1)], dim=-1)

    def forward(self, states: th.Tensor) -> th.Tensor:
        """:return: the log-probability of each value of each choice"""
        return self.compute_log_softmax(self.apply_masks(self.network(states), states))

    def sample(self, states: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """:return: one-hot actions, and the log-probabilities"""
        log_probabilities = self(states)
        scores = (log_probabilities - th.empty_like(log_probabilities).exponential_().log()).split(self.sizes, dim=-1)
        one_hots = [F.one_hot(part.argmax(dim=-1), part.shape[-1]) for part in scores]
        return th.cat(one_hots, dim=-1).float(), log_probabilities

    def list_alternatives(self, actions: th.Tensor) -> th.Tensor:
        """:return: for each value of each choice, the action with that one choice replaced, as (batch, values, features)"""
        same_choice = th.block_diag(*(actions.new_ones(size, size) for size in self.sizes))
        return actions[:, None] * (1 - same_choice) + th.eye(len(same_choice), device=actions.device)

    def encode(self, actions: th.Tensor) -> th.Tensor:
        """:return: one-hot actions as the model reads them"""
        return actions[..., 1::2] if self.is_binary else actions


Actor = GaussianActor | CategoricalActor
