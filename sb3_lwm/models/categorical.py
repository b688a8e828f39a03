from collections.abc import Sequence

import torch as th
from torch import nn

_MAX_LOGIT = 20.0


class CategoricalFeatures(nn.Module):
    """
    The distribution of a flat state's one-hot groups and bits, from one logit per feature. Callers mask out the other
    features with ``is_discrete``.

    :param group_sizes: for consecutive features, the size of each one-hot group; 1 for a bit or a continuous feature
    """

    groups: th.Tensor
    is_one_hot: th.Tensor
    is_discrete: th.Tensor

    def __init__(self, group_sizes: Sequence[int]) -> None:
        super().__init__()
        groups = [group for group, size in enumerate(group_sizes) for _ in range(size)]
        self.register_buffer("groups", th.tensor(groups), persistent=False)
        self.register_buffer("is_one_hot", th.tensor([group_sizes[group] > 1 for group in groups]), persistent=False)
        self.register_buffer("is_discrete", self.is_one_hot.clone())

    def detect_bits(self, states: th.Tensor) -> None:
        """Treat every feature that takes both of the values 0 and 1, and no other, as a bit."""
        # With a tolerance, since undoing a VecNormalize leaves rounding errors
        is_zero, is_one = states.abs() < 1e-4, (states - 1).abs() < 1e-4
        self.is_discrete = self.is_one_hot | ((is_zero | is_one).all(dim=0) & is_zero.any(dim=0) & is_one.any(dim=0))

    def _reduce_groups(self, values: th.Tensor, reduction: str) -> th.Tensor:
        groups = self.groups.expand_as(values)
        return th.zeros_like(values).scatter_reduce(-1, groups, values, reduction, include_self=False).gather(-1, groups)

    def _compute_log_normalizers(self, logits: th.Tensor) -> th.Tensor:
        # A bit is a group whose second logit is 0
        return (self._reduce_groups(logits.exp(), "sum") + ~self.is_one_hot).log()

    def compute_cross_entropy(self, logits: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """:return: for each feature, its share of its group's negative log-likelihood"""
        logits = _bound_logits(logits)
        return th.where(self.is_one_hot, targets, 1.0) * self._compute_log_normalizers(logits) - targets * logits

    def select(self, logits: th.Tensor, uniform_noise: th.Tensor | None) -> th.Tensor:
        """:return: a sample, or without noise the mode, with the gradient of the probabilities (straight-through)"""
        scores = logits = _bound_logits(logits)
        if uniform_noise is not None:
            uniform_noise = uniform_noise.clamp(1e-7, 1 - 1e-7)
            scores = logits + th.where(self.is_one_hot, -(-uniform_noise.log()).log(), uniform_noise.logit())
        # The tiny ramp breaks ties
        scores = scores.detach() + 1e-5 * th.linspace(0, 1, len(self.groups), device=scores.device)
        selected = th.where(self.is_one_hot, scores == self._reduce_groups(scores, "amax"), scores > 0)
        probabilities = (logits - self._compute_log_normalizers(logits)).exp()
        return selected + (probabilities - probabilities.detach())


def _bound_logits(logits: th.Tensor) -> th.Tensor:
    return _MAX_LOGIT * (logits / _MAX_LOGIT).tanh()
