"""The part of a feature vector that predicts its future, by canonical variate analysis (Larimore, 1990)."""

import torch as th

# Relative to the largest variance. It keeps nearly constant features from being magnified.
_RIDGE = 1e-3
_MIN_CORRELATION, _MIN_DIRECTIONS = 0.7, 2


def _compute_whitening(rows: th.Tensor) -> th.Tensor:
    variances, directions = th.linalg.eigh(rows.T @ rows / len(rows))
    return directions / (variances + _RIDGE * variances[-1] + 1e-12).sqrt()


def find_predictive_directions(features: th.Tensor, future_features: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """
    Each argument has one row per step.

    :param actions: all between ``features`` and ``future_features``. Their effect on both is removed first.
    :return: (directions, features), the most predictive first. A projection onto one has about unit variance.
    """
    features, future_features, actions = (
        (rows - rows.mean(dim=0)).cpu().double() for rows in (features, future_features, actions)
    )
    regression = th.linalg.pinv(actions)
    present, future = (rows - actions @ (regression @ rows) for rows in (features, future_features))
    whitening = _compute_whitening(present)
    covariance = (present @ whitening).T @ (future @ _compute_whitening(future)) / len(present)
    directions, correlations, _ = th.linalg.svd(covariance, full_matrices=False)
    count = max(int((correlations > _MIN_CORRELATION).sum()), _MIN_DIRECTIONS)
    return (whitening @ directions[:, :count]).T.float()
