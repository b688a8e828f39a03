"""Running statistics of curiosity's inputs and bonuses. They never decay, so each limits the effect of an outlier."""

from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_lwm.common.spaces import match_channel_order, to_planes
from sb3_lwm.models.scaling import LeafScaling

# Differences of larger values overflow float32
_MAX_MAGNITUDE = 1e37


class RunningRms:
    """
    Divides a bonus by its running RMS. It is not centered, so no bonus becomes negative.

    :param max_ratio: in the statistics, a bonus is clipped to this multiple of the RMS of the nonzero bonuses
    """

    def __init__(self, max_ratio: float = 20.0) -> None:
        self.max_ratio = max_ratio
        # The count, the sum of squares and the count of nonzero values. In NumPy, because not all devices have float64.
        self.totals = np.zeros(3)

    def __call__(self, values: np.ndarray, update: bool) -> np.ndarray:
        if update:
            self._update_totals(values)
        count, square_sum, _ = self.totals
        return values / np.sqrt(square_sum / count) if square_sum > 1e-20 * count else np.zeros_like(values)

    def _update_totals(self, values: np.ndarray) -> None:
        squares = np.square(values[values != 0], dtype=np.float64)
        if len(squares):
            _, square_sum, nonzero_count = self.totals
            typical_square = square_sum / nonzero_count if square_sum else np.quantile(squares, 0.5, method="lower")
            squares = np.minimum(squares, self.max_ratio**2 * typical_square)
        self.totals += len(values), squares.sum(), len(squares)


class RunningRange(nn.Module):
    """
    Scales floats to [-1, 1] by their running range. A running variance would magnify rare values.

    The confirmed range is the one that ``n_extremes`` batches have reached. A value that is further outside it than its
    width is an outlier, and does not extend the range. A feature that was constant has no outliers until it varies.

    :param n_extremes: should exceed the depth of a frame stack, since one frame can be part of that many batches
    """

    # The smallest minima and the largest maxima of all batches, the most extreme first
    low: th.Tensor
    high: th.Tensor
    # The offset of both, so that float32 resolves a feature of a wider dtype that has a large offset
    origin: th.Tensor

    def __init__(self, scaling: LeafScaling, n_extremes: int = 8) -> None:
        super().__init__()
        self.register_buffer("low", th.full((n_extremes, *scaling.mean.shape), th.inf))
        self.register_buffer("high", th.full((n_extremes, *scaling.mean.shape), -th.inf))
        self.register_buffer("origin", th.zeros_like(scaling.mean))

    def update(self, scaling: LeafScaling, values: np.ndarray) -> None:
        if not scaling.is_standardized:
            return
        lows, highs = self.low.cpu().numpy(), self.high.cpu().numpy()
        rows = values.reshape(-1, *lows.shape[1:])
        extremes = np.stack([rows.min(axis=0), rows.max(axis=0)]).astype(np.float64)
        if not (np.abs(extremes) < _MAX_MAGNITUDE).all():
            return
        is_wide = not np.can_cast(values.dtype, np.float32)
        if is_wide and np.isinf(lows).all():
            self.origin.copy_(th.as_tensor(np.clip(0, *extremes)))
        origin = self.origin.cpu().numpy().astype(np.float64)
        low, high = np.split((extremes - origin).astype(np.float32), 2)
        if ((low >= lows[-1]) & (high <= highs[-1])).all():
            return
        lows = np.sort(np.concatenate([lows, low]), axis=0)[: len(self.low)]
        highs = -np.sort(-np.concatenate([highs, high]), axis=0)[: len(self.low)]
        self.low.copy_(th.as_tensor(lows))
        self.high.copy_(th.as_tensor(highs))

        confirmed = np.isfinite(lows).sum(axis=0).min() - 1
        tolerance = np.where(highs[confirmed] > lows[confirmed], highs[confirmed] - lows[confirmed], np.inf)
        low = np.where(lows >= lows[confirmed] - tolerance, lows, np.inf).min(axis=0)
        high = np.where(highs <= highs[confirmed] + tolerance, highs, -np.inf).max(axis=0)
        mean = np.clip(-origin, low, high)
        radius = np.maximum(high - mean, mean - low)
        scaling.mean.copy_(th.as_tensor(origin + mean))
        if is_wide:
            scaling.mean_residual = scaling.mean.new_tensor(origin - scaling.mean.cpu().numpy() + mean)
        scaling.std.copy_(th.as_tensor(np.where(radius > 0, radius, 1.0)))

    def _load_from_state_dict(self, state_dict: dict[str, th.Tensor], prefix: str, *args: Any) -> None:
        # Up to format version 2 there is one range, which counts as confirmed
        for name, buffer in self.named_buffers():
            state_dict[prefix + name] = state_dict[prefix + name].expand_as(buffer)
        super()._load_from_state_dict(state_dict, prefix, *args)


class RunningImageMean(nn.Module):
    """Fits an ``ImageCentering`` to the first ``n_images`` images, with a standard deviation of at least ``min_std``."""

    image_count: th.Tensor
    mean_square: th.Tensor

    def __init__(self, n_images: int = 4096, min_std: float = 0.04) -> None:
        super().__init__()
        self.n_images, self.min_std = n_images, min_std
        self.register_buffer("image_count", th.zeros((), dtype=th.int64))
        self.register_buffer("mean_square", th.zeros(()))

    def update(self, scaling: LeafScaling, values: np.ndarray) -> None:
        if self.image_count >= self.n_images:
            return
        images = to_planes(match_channel_order(th.tensor(values, device=scaling.mean.device), scaling.space)) / 255
        self.image_count += len(images)
        weight = len(images) / int(self.image_count)
        scaling.mean.lerp_(images.mean(dim=0), weight)
        self.mean_square.lerp_(images.square().mean(), weight)
        scaling.std.copy_((self.mean_square - scaling.mean.square().mean()).clamp(min=self.min_std**2).sqrt())
