import torch as th
from torch import nn

# Memory and time grow with the square of the feature count
_MAX_FEATURES = 4096


class NoiseFilter(nn.Module):
    """
    Detects features whose changes correlate with neither the action nor any other feature, as those of a noisy TV.

    This also works if the agent controls when the noise is resampled, which does not predict the direction of a change.
    It misses noise whose features are correlated, and classifies an isolated toggle switch as noise.
    """

    # A feature is classified only after this many changes
    min_changes = 200
    # A correlation of this many standard errors is significant
    z_threshold = 6.0
    # All transitions are used up to this count, and after that one in ``stride``
    warmup_samples, stride = 8192, 8
    cross_products: th.Tensor
    variance: th.Tensor
    n_changes: th.Tensor
    n_samples: th.Tensor

    def __init__(self, n_features: int, n_action_features: int) -> None:
        super().__init__()
        if n_features > _MAX_FEATURES:
            raise ValueError(f"ignore_noise supports up to {_MAX_FEATURES} features, but the observations have {n_features}.")
        for name in ("cross_products", "variance"):
            self.register_buffer(name, th.zeros(n_features, n_features + n_action_features))
        self.register_buffer("n_changes", th.zeros(n_features))
        self.register_buffer("n_samples", th.zeros((), dtype=th.int64))

    def forward(self, features: th.Tensor, actions: th.Tensor, next_features: th.Tensor) -> th.Tensor:
        """Update the statistics with these transitions. :return: a mask of the features that are noise"""
        rows = slice(None, None, 1 if self.n_samples < self.warmup_samples else self.stride)
        features = features[rows].float()
        changes, regressors = next_features[rows].float() - features, th.cat([features, actions[rows]], dim=1)
        self.cross_products.addmm_(changes.T, regressors).fill_diagonal_(0)
        self.variance.addmm_(changes.T.square(), regressors.square())
        self.n_changes += (changes != 0).sum(dim=0)
        self.n_samples += len(changes)
        is_tested = self.n_changes >= self.min_changes
        is_uncorrelated = self.cross_products[is_tested].square() <= self.z_threshold**2 * self.variance[is_tested]
        return is_tested.masked_scatter(is_tested, is_uncorrelated.all(dim=1))
