"""An encoder for moving sprites on a static background, whose latent holds their positions and velocities."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_lwm.common.spaces import get_feature_shape, is_exporting
from sb3_lwm.common.validation import PositiveFloat, PositiveInt, UnitInterval
from sb3_lwm.data import TransitionStore
from sb3_lwm.models.frames import ChannelCount, FrameEncoder

_PATCH_RADIUS = 2
# The dilation of the motion mask, in pixels
_MASK_MARGIN = 3
# They bound the time and the memory of estimating the background
_MAX_BACKGROUND_STEPS, _MAX_BACKGROUND_VALUES = 4000, 2**25
_CAMERA_LATENT_DIM = 16


class ForegroundPixels(NamedTuple):
    """The foreground pixels of a batch of frames."""

    frame_indices: th.Tensor
    # (row, column)
    coordinates: th.Tensor
    # The difference from the background in each channel, and its largest absolute value
    differences: th.Tensor
    contrasts: th.Tensor
    # Of the assignment to each keypoint
    logits: th.Tensor


def _find_outliers(frames: th.Tensor, low: th.Tensor, high: th.Tensor) -> th.Tensor:
    """:return: the flat indices into (frames, height, width) of the pixels with a channel outside its bounds"""
    if not frames.is_cpu:
        return ((frames > high) | (frames < low)).any(dim=1).flatten().nonzero()[:, 0]
    # On a CPU, NumPy is several times faster than torch
    values = frames.numpy(force=True)
    return th.from_numpy(np.flatnonzero(((values > high.numpy()) | (values < low.numpy())).any(axis=1)))


class KeypointEncoder(FrameEncoder):
    """
    Assigns each foreground pixel to one of a few keypoints, each of which is the centroid of its pixels.

    The latent holds each keypoint's presence and position in the newest frame, its velocity between the frames of the
    stack, and the offset of each pair of keypoints. Only foreground pixels pass through a network, which makes it fast.

    :param n_keypoints: at least the number of relevant sprites
    :param foreground_threshold: a pixel, scaled to [0, 1], is foreground if it differs from the background by more
    :param max_foreground_fraction: a frame with more foreground, such as a flash, is treated as empty
    :param min_change_rate: foreground that changes on a smaller fraction of its steps, such as a score, is masked out
    :param velocity_scale: the unit of the latent's velocities, in pixels per frame
    :param offset_scale: the unit of the latent's offsets, in pixels
    :param max_size: larger frames are downsampled by an integer factor, and the options in pixels refer to the result
    :param latent_dim: if given, the latent is instead a projection onto at most this many directions that predict the future.
        It drops keypoints that only flicker or mirror the last action, whose noise a policy would exploit in imagination.
    """

    inferred_options = (*FrameEncoder.inferred_options, "max_size", "min_change_rate", "latent_dim")
    # Of a new model. Stored ones without the option read frames at their full size.
    default_max_size = 128
    background: th.Tensor
    motion_mask: th.Tensor
    half_size: th.Tensor
    patch_offsets: th.Tensor
    pairs: th.Tensor
    projection_weight: th.Tensor | None
    projection_bias: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        n_keypoints: PositiveInt = 6,
        foreground_threshold: PositiveFloat = 0.04,
        max_foreground_fraction: UnitInterval = 0.25,
        min_change_rate: UnitInterval = 0.1,
        velocity_scale: PositiveFloat = 3.0,
        offset_scale: PositiveFloat = 8.0,
        n_channels: ChannelCount = 1,
        max_size: PositiveInt | None = None,
        latent_dim: PositiveInt | None = None,
    ) -> None:
        super().__init__(observation_space, n_channels)
        self.n_keypoints, self.velocity_scale, self.offset_scale = n_keypoints, velocity_scale, offset_scale
        self.foreground_threshold, self.max_foreground_fraction = foreground_threshold, max_foreground_fraction
        self.min_change_rate = min_change_rate
        input_size = get_feature_shape(observation_space)[1:]
        self.stride = math.ceil(max(input_size) / max_size) if max_size else 1
        self.frame_shape = height, width = tuple(math.ceil(length / self.stride) for length in input_size)
        n_features = n_keypoints * (1 + 2 * self.n_frames) + n_keypoints * (n_keypoints - 1)
        self.latent_shape = (latent_dim or n_features,)
        self.register_buffer("projection_weight", th.eye(latent_dim, n_features) if latent_dim else None)
        self.register_buffer("projection_bias", th.zeros(latent_dim) if latent_dim else None)
        self.register_buffer("background", th.zeros(self.n_channels, height, width).squeeze(0))
        self.register_buffer("motion_mask", th.ones(height, width))
        offsets = th.arange(-_PATCH_RADIUS, _PATCH_RADIUS + 1)
        self.register_buffer("patch_offsets", (offsets[:, None] * width + offsets).ravel(), persistent=False)
        self.register_buffer("half_size", th.tensor([height / 2, width / 2]), persistent=False)
        self.register_buffer("pairs", th.triu_indices(n_keypoints, n_keypoints, 1), persistent=False)
        input_dim = self.n_channels * len(offsets) ** 2 + 2
        self.assignment_network = nn.Sequential(
            nn.Linear(input_dim, 48), nn.ReLU(True), nn.Linear(48, 48), nn.ReLU(True), nn.Linear(48, n_keypoints)
        )

    @classmethod
    def infer_options(cls, data: TransitionStore) -> dict[str, Any]:
        options = super().infer_options(data) | {"max_size": cls.default_max_size}
        is_arcade_game = options.get("n_channels") == 1 and not isinstance(data.action_space, spaces.Box)
        # To a camera, what stays still during an episode is a goal or an object rather than a score
        return options if is_arcade_game else options | {"min_change_rate": 0.0, "latent_dim": _CAMERA_LATENT_DIM}

    def find_differences(self, frames: th.Tensor, others: th.Tensor) -> th.Tensor:
        """:return: (frames, height, width), whether any channel of a pixel differs by more than the threshold"""
        return ((frames - others).abs_() > self.foreground_threshold).any(dim=1)

    def read_frame_pairs(self, data: TransitionStore, key: str, steps: np.ndarray) -> list[th.Tensor]:
        """:return: the arguments of ``fit_background``, from as many of the first steps as it needs"""
        steps = steps[: min(_MAX_BACKGROUND_STEPS, _MAX_BACKGROUND_VALUES // self.background.numel())]
        return [self.read_frames(data, key, indices[steps]).to(self.background) for indices in (data.sources, data.targets)]

    def fit_background(self, frames: th.Tensor, next_frames: th.Tensor) -> None:
        """Estimate ``background`` and ``motion_mask`` from pairs of consecutive frames."""
        self.background.copy_(frames.median(dim=0).values.view_as(self.background))
        # In either frame of a pair
        is_foreground = self.find_differences(frames, self.background) | self.find_differences(next_frames, self.background)
        is_usable = is_foreground.float().mean(dim=(1, 2)) <= self.max_foreground_fraction
        if is_usable.float().mean() < 0.5:
            raise ValueError(
                "The keypoint model needs a still background, but in most frames the foreground exceeds "
                f"max_foreground_fraction={self.max_foreground_fraction}. Use the contrastive objective."
            )
        if not self.min_change_rate:
            self.motion_mask.fill_(1)
            return
        is_changed = self.find_differences(frames, next_frames)
        # Pooled, because a single pixel has too few samples
        counts = th.stack([is_changed[is_usable].sum(dim=0), is_foreground[is_usable].sum(dim=0)])
        change_counts, foreground_counts = F.avg_pool2d(counts[:, None].float(), 3, 1, 1)
        is_dynamic = (change_counts > self.min_change_rate * foreground_counts).float()
        is_static = (change_counts < self.min_change_rate * foreground_counts).float()
        self.motion_mask.copy_((F.max_pool2d(is_dynamic, 2 * _MASK_MARGIN + 1, 1, _MASK_MARGIN) * (1 - is_static))[0])

    def find_foreground(self, frames: th.Tensor) -> ForegroundPixels:
        """:param frames: (frames, channels, height, width)"""
        _, n_channels, height, width = frames.shape
        n_pixels, thresholds = height * width, self.foreground_threshold / self.motion_mask
        indices = _find_outliers(frames, self.background - thresholds, self.background + thresholds)
        frame_indices = indices // n_pixels
        is_usable = (frame_indices.bincount() <= self.max_foreground_fraction * n_pixels)[frame_indices]
        frame_indices, flat_indices = frame_indices[is_usable], indices[is_usable] % n_pixels
        coordinates = th.stack([flat_indices // width, flat_indices % width], dim=1).float()
        patch_indices = (flat_indices[:, None, None] + self.patch_offsets).clamp_(0, n_pixels - 1)
        # As (pixels, channels, patch)
        value_indices = patch_indices + n_pixels * th.arange(n_channels, device=frames.device)[:, None]
        patch_values = frames.take(value_indices + frame_indices[:, None, None] * (n_channels * n_pixels))
        patches = (patch_values - self.background.take(value_indices)) * self.motion_mask.take(patch_indices)
        logits = self.assignment_network(th.cat([4 * patches.flatten(1), 2 * (coordinates / self.half_size - 1)], dim=1))
        differences = patches[..., len(self.patch_offsets) // 2]
        return ForegroundPixels(frame_indices, coordinates, differences, differences.abs().amax(dim=1), logits)

    def compute_centroids(
        self, pixels: ForegroundPixels, assignments: th.Tensor, n_frames: int
    ) -> tuple[th.Tensor, th.Tensor]:
        """:return: each keypoint's mass, as (frames, keypoints, 1), and its position in pixels, as (frames, keypoints, 2)"""
        moments = F.pad(pixels.coordinates, (1, 0), value=1.0) * pixels.contrasts[:, None]
        weighted = (assignments[:, :, None] * moments[:, None]).flatten(1)
        sums = weighted.new_zeros(n_frames, 3 * self.n_keypoints).index_add(0, pixels.frame_indices, weighted)
        return self._normalize_moments(sums.view(n_frames, -1, 3))

    def _compute_sparse_centroids(self, frames: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        pixels = self.find_foreground(frames)
        # A hard assignment keeps unused keypoints from jittering; the gradients are straight-through
        assignments = F.one_hot(pixels.logits.argmax(dim=1), self.n_keypoints).float()
        if pixels.logits.requires_grad:
            probabilities = pixels.logits.softmax(dim=1)
            assignments = assignments + (probabilities - probabilities.detach())
        return self.compute_centroids(pixels, assignments, len(frames))

    def _compute_dense_centroids(self, frames: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """``_compute_sparse_centroids`` on all pixels, which is slower, but has the fixed shapes that an export needs."""
        height, width = self.frame_shape
        thresholds = self.foreground_threshold / self.motion_mask
        is_outside = (frames > self.background + thresholds) | (frames < self.background - thresholds)
        is_foreground = is_outside.flatten(2).float().amax(dim=1)
        is_usable = is_foreground.sum(dim=1, keepdim=True) <= self.max_foreground_fraction * height * width
        contrasts = ((frames - self.background) * self.motion_mask).flatten(2)
        indices = th.arange(height * width, device=frames.device)
        patch_indices = (indices[:, None] + self.patch_offsets).clamp(0, height * width - 1)
        coordinates = th.stack([indices // width, indices % width], dim=1).float()
        scaled_coordinates = (2 * (coordinates / self.half_size - 1)).expand(frames.shape[0], -1, -1)
        patches = contrasts[:, :, patch_indices].transpose(1, 2).flatten(2)
        logits = self.assignment_network(th.cat([4 * patches, scaled_coordinates], dim=2))
        masses = is_foreground * is_usable * contrasts.abs().amax(dim=1)
        assignments = F.one_hot(logits.argmax(dim=2), self.n_keypoints) * masses[..., None]
        return self._normalize_moments(assignments.transpose(1, 2) @ F.pad(coordinates, (1, 0), value=1.0))

    def _normalize_moments(self, sums: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return sums[..., :1], (sums[..., 1:] + 1e-4 * self.half_size) / (sums[..., :1] + 1e-4)

    def keypoints(self, stacks: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """:return: presence, from 0 to 1, and (row, column) in ``split_frames``, as (batch, frames, keypoints, ...)"""
        compute_centroids = self._compute_dense_centroids if is_exporting() else self._compute_sparse_centroids
        masses, positions = compute_centroids(self.split_frames(stacks).flatten(0, 1))
        presence, shape = (masses / (4 * self.foreground_threshold)).clamp(max=1), (-1, self.n_frames, self.n_keypoints)
        return presence.reshape(*shape, 1), positions.reshape(*shape, 2)

    def forward(self, stacks: th.Tensor) -> th.Tensor:
        features = self.compute_features(stacks)
        return features if self.projection_weight is None else F.linear(features, self.projection_weight, self.projection_bias)

    def compute_features(self, stacks: th.Tensor) -> th.Tensor:
        presence, positions = self.keypoints(stacks)
        velocities = ((positions[:, 1:] - positions[:, :-1]) / self.velocity_scale).clamp(-3, 3)
        velocities = velocities * presence[:, 1:] * presence[:, :-1]
        presence, positions = presence[:, -1], positions[:, -1]
        first, second = self.pairs[0], self.pairs[1]
        offsets = ((positions[:, first] - positions[:, second]) / self.offset_scale).tanh()
        offsets = offsets * presence[:, first] * presence[:, second]
        features = [presence, 2 * (positions / self.half_size - 1) * presence, velocities, offsets]
        return th.cat([feature.flatten(1) for feature in features], dim=1)
