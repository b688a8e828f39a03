"""Input scaling, which is fitted to the training data and stored with the model."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_lwm.common.spaces import (
    get_feature_shape,
    has_pixels,
    is_exporting,
    is_planar,
    match_channel_order,
    preprocess,
    to_planes,
)
from sb3_lwm.data.observations import Column

_IMAGE_SAMPLE_SIZE = 256
# Bounds the gain for pixels that are constant in the data
_MIN_IMAGE_STD = 0.04
# Dtypes that a cast to float32 may round
_WIDE_DTYPES = (th.float64, th.int64, th.int32)
# Beyond the data's range, the standardized distance saturates at _NEAR_LIMIT, and a logarithm of the raw distance is added
_NEAR_LIMIT, _FAR_GAIN = 3.0, 2.0
# How far beyond the data's range a scaled input must lie to bypass the network
_BYPASS_MARGIN = 2.0
# These exist only after ``fit``, so a model that was stored without them scales linearly
_FITTED_BUFFERS = ("mean_residual", "limits", "far_slope", "bypass_limits", "bypass_weight")


def get_reference_scale(space: spaces.Box) -> np.ndarray:
    """:return: for each feature, a data-independent scale: 1, or half the range of its bounds if that is less"""
    half_range = space.high.astype(np.float64) / 2 - space.low.astype(np.float64) / 2
    return np.where(half_range > 0, np.minimum(half_range, 1.0), 1.0)


class LeafScaling(nn.Module):
    """
    Converts one leaf of SB3's preprocessed observations to the shape and scale that encoders read.

    A fitted Box is standardized over the range of its data. Beyond that range it is compressed, strictly monotonically, so
    states that the data lacked stay distinct and small.

    :param bypass_dim: the size of the vectors that ``compute_bypass`` returns, if it is to be used
    """

    mean: th.Tensor
    std: th.Tensor
    # The float32 rounding error of the mean of a wider dtype
    mean_residual: th.Tensor | None
    # The data's minimum and maximum, standardized
    limits: th.Tensor | None
    far_slope: th.Tensor
    bypass_limits: th.Tensor
    bypass_weight: th.Tensor | None

    def __init__(self, space: spaces.Space, bypass_dim: int | None = None) -> None:
        super().__init__()
        self.space, self.bypass_dim = space, bypass_dim
        self.is_planar = is_planar(space)
        # Pixels, one-hots and bits lie in [0, 1] already
        self.is_standardized = isinstance(space, spaces.Box) and not has_pixels(space)
        # SB3 scales only 3-D pixels
        self.has_unscaled_pixels = has_pixels(space) and not is_image_space(space)
        shape = () if self.is_planar or not self.is_standardized else (spaces.flatdim(space),)
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("std", th.ones(shape))
        for name in _FITTED_BUFFERS:
            self.register_buffer(name, None)

    def _load_from_state_dict(self, state_dict: dict[str, th.Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}mean" in state_dict:
            for name in _FITTED_BUFFERS:
                stored = state_dict.get(prefix + name)
                setattr(self, name, None if stored is None else th.empty_like(stored, device=self.mean.device))
            self.is_standardized |= self.limits is not None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def fit(self, column: Column) -> None:
        # VecNormalize turns pixels into floats, but changes the space only if SB3 classifies it as an image
        self.is_standardized |= self.has_unscaled_pixels and column.rows.dtype.kind == "f"
        if not isinstance(self.space, spaces.Box):
            self._fit_categorical(column.rows)
        elif self.is_standardized:
            self._fit_box(column.rows, self.space)

    def _fit_box(self, rows: np.ndarray, space: spaces.Box) -> None:
        flat = rows.reshape(-1, *self.mean.shape)
        mean = flat.mean(axis=0, dtype=np.float64)
        # In chunks, because NumPy's std would copy all the data as float64
        chunks = np.array_split(flat, flat.size // 2**18 + 1)
        std = np.sqrt(sum(np.square(chunk - mean).sum(axis=0) for chunk in chunks) / len(flat))
        extremes = np.stack([flat.min(axis=0), flat.max(axis=0)])
        low, high = space.low.reshape(-1, *self.mean.shape).min(axis=0), space.high.reshape(-1, *self.mean.shape).max(axis=0)
        reference = get_reference_scale(space).reshape(-1, *self.mean.shape).max(axis=0)
        if not ((low <= extremes) & (extremes <= high)).all():
            # Behind a VecNormalize, the bounds are those of the raw values
            reference = np.ones_like(reference)

        is_constant = std <= np.maximum((1e-6 if flat.dtype == np.float32 else 1e-14) * np.abs(mean), 1e-9)
        std = np.where(is_constant, reference, std)
        self.mean.copy_(th.as_tensor(mean))
        self.std.copy_(th.as_tensor(std))
        if max(flat.itemsize, np.dtype(space.dtype).itemsize) > 4 or flat.dtype == np.int32:
            self.mean_residual = self._to_buffer(mean - self.mean.cpu().numpy())
        if self.is_planar and np.array_equal(extremes, [low, high]):
            # No legal value lies beyond the data
            return
        self.limits = self._standardize(th.as_tensor(extremes, device=self.mean.device))
        self.far_slope = self._to_buffer(std / np.maximum(np.ptp(extremes.astype(np.float64), axis=0), reference))
        margin = np.where(is_constant, 0, _BYPASS_MARGIN)
        self._create_bypass(self.limits + self._to_buffer(np.stack([-margin, margin])))

    def _fit_categorical(self, rows: np.ndarray) -> None:
        chunks = np.array_split(rows, min(len(rows) * spaces.flatdim(self.space) // 2**18 + 1, len(rows)))
        features = (self(preprocess(th.tensor(chunk), self.space)) for chunk in chunks)
        extremes = th.cat([th.stack(tuple(chunk.aminmax(dim=0))) for chunk in features])
        low, high = extremes.aminmax(dim=0)
        if (low == high).any():
            self._create_bypass(self._to_buffer(th.stack([low, high])))

    def _create_bypass(self, limits: th.Tensor) -> None:
        if self.bypass_dim and not self.is_planar:
            self.bypass_limits, self.bypass_weight = limits, self._to_buffer(th.randn(limits.shape[1], self.bypass_dim).sign())

    def _to_buffer(self, values: Any) -> th.Tensor:
        return th.as_tensor(values).to(self.mean)

    def _standardize(self, batch: th.Tensor) -> th.Tensor:
        if self.mean_residual is None:
            return (batch.float() - self.mean).div_(self.std)
        # Subtract a large offset before the cast to float32, which would lose the low digits
        offset = self.mean.to(batch.dtype if batch.dtype in _WIDE_DTYPES else th.float32)
        return ((batch - offset).float() - (self.mean - offset.float() + self.mean_residual)).div_(self.std)

    def preprocess(self, batch: th.Tensor, is_channels_last: bool) -> th.Tensor:
        """:return: the input of ``forward``, from observations as the env returns them"""
        if is_channels_last and batch.ndim == 4 and batch.dtype == th.uint8 and not is_exporting():
            # Before the cast to float, while the copy is a quarter of the size
            batch = match_channel_order(batch, self.space).contiguous(memory_format=th.channels_last)
        is_wide = batch.dtype in _WIDE_DTYPES and isinstance(self.space, spaces.Box) and not has_pixels(self.space)
        return batch if is_wide else preprocess(batch, self.space)

    def forward(self, batch: th.Tensor) -> th.Tensor:
        batch = to_planes(match_channel_order(batch, self.space)) if self.is_planar else batch.reshape(batch.shape[0], -1)
        if self.limits is None:
            batch = batch / 255.0 if self.has_unscaled_pixels else batch
            return self._standardize(batch) if self.is_standardized else batch
        standardized = self._standardize(batch)
        clamped = standardized.clamp(*self.limits.unbind())
        # The usual case; on a GPU the comparison would synchronize
        if clamped.is_cpu and not is_exporting() and clamped.equal(standardized):
            return clamped
        excess = standardized - clamped
        distance = excess.abs().clamp(max=1e30)
        compressed = _NEAR_LIMIT * distance / (distance + _NEAR_LIMIT) + _FAR_GAIN * (distance * self.far_slope).log1p()
        return clamped.addcmul(excess.sign(), compressed)

    def compute_bypass(self, scaled: th.Tensor) -> th.Tensor:
        """
        :return: a fixed random projection of how far ``scaled`` lies beyond the data, to be added to the latent. A network
            learns to ignore a feature that was constant or only noise in its data, even if the policy later depends on it.
        """
        assert self.bypass_weight is not None
        return (scaled - scaled.clamp(*self.bypass_limits.unbind())) @ self.bypass_weight


class IdentityScaling(LeafScaling):
    """Changes only the shape and the dtype of a leaf."""

    def __init__(self, space: spaces.Space, bypass_dim: int | None = None) -> None:
        super().__init__(space)
        self.is_standardized = self.has_unscaled_pixels = False

    def fit(self, column: Column) -> None:
        pass

    def forward(self, batch: th.Tensor) -> th.Tensor:
        return super().forward(batch).float()


class ImageCentering(LeafScaling):
    """
    Subtracts the mean image and standardizes the residual. Small sprites, such as Pong's, otherwise contribute so little
    variance that the encoder collapses.
    """

    def __init__(self, space: spaces.Space) -> None:
        super().__init__(space)
        self.is_standardized = True
        self.mean = th.zeros(get_feature_shape(space))

    def fit(self, column: Column) -> None:
        sample = column[np.random.default_rng(0).integers(len(column), size=_IMAGE_SAMPLE_SIZE)]
        images = to_planes(th.as_tensor(sample)) / 255
        self.mean.copy_(images.mean(dim=0))
        self.std.copy_((images - self.mean).std().clamp(min=_MIN_IMAGE_STD))
