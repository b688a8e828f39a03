"""Testing on held-out frames whether keypoints can describe an env's images, before any network is fitted."""

import cv2
import numpy as np
import torch as th
from torch.nn import functional as F

from sb3_lwm.common.spaces import get_leaves_by_key
from sb3_lwm.data import TransitionStore
from sb3_lwm.models.frames import get_image_keys
from sb3_lwm.models.keypoints import KeypointEncoder

_HELD_OUT_FRAMES, _BACKGROUND_FRAMES = 400, 200
# The fraction of frames in which a typical foreground pixel is foreground. It nears 0.5 at the edges of an object that only
# jitters, whose interior is then part of the median frame. InvertedPendulum has 0.42, and Pendulum 0.29.
_MAX_OCCUPANCY = 0.36
# The fraction of the masked foreground within _CONTACT_RADIUS pixels of a moving object's path. Pong has 0, and Breakout 0.2.
_MAX_CONTACT_FRACTION, _CONTACT_RADIUS = 0.05, 3


def find_keypoint_obstacle(data: TransitionStore) -> str | None:
    """:return: why keypoints would not describe one of the images, if they would not"""
    options = KeypointEncoder.infer_options(data)
    counts = options.pop("n_channels")
    steps = np.random.default_rng(0).permutation(len(data))
    held_out, training = np.split(steps, [min(_HELD_OUT_FRAMES, len(steps) // 2)]) if len(steps) > 1 else (steps, steps)
    for key in get_image_keys(data.observation_space):
        space = get_leaves_by_key(data.observation_space)[key]
        with th.random.fork_rng(devices=[]):
            encoder = KeypointEncoder(space, n_channels=counts[key] if key else counts, **options)
        background = encoder.read_frames(data, key, data.targets[training[:_BACKGROUND_FRAMES]]).median(dim=0).values
        foreground = encoder.find_differences(encoder.read_frames(data, key, data.targets[held_out]), background).float()
        if obstacle := _find_foreground_obstacle(encoder, foreground):
            return obstacle
        if encoder.min_change_rate:
            encoder.fit_background(*encoder.read_frame_pairs(data, key, training))
            if obstacle := _find_mask_obstacle(encoder, foreground):
                return obstacle
    return None


def _dilate_masks(masks: th.Tensor, radius: int) -> th.Tensor:
    return F.max_pool2d(masks, 2 * radius + 1, 1, radius)


def _find_foreground_obstacle(encoder: KeypointEncoder, foreground: th.Tensor) -> str | None:
    """:param foreground: (frames, height, width)"""
    fraction = foreground.mean(dim=(1, 2)).quantile(0.9).item()
    if not 0 < fraction <= encoder.max_foreground_fraction / 2:
        return f"{fraction:.0%} of a frame differs from the background"
    frequencies = foreground.mean(dim=0)
    if frequencies.square().sum() > _MAX_OCCUPANCY * frequencies.sum():
        return "the objects move too little to stand out from the background"
    # Dilated, so that the fragments of a thin object count once
    masks = _dilate_masks(foreground, 1).byte().numpy()
    n_objects = np.quantile([cv2.connectedComponents(mask)[0] - 1 for mask in masks], 0.75)
    return f"many frames have {n_objects:.0f} objects or more" if n_objects > encoder.n_keypoints else None


def _find_mask_obstacle(encoder: KeypointEncoder, foreground: th.Tensor) -> str | None:
    """The encoder masks out what seldom changes. That is right for a score, but not for bricks that a ball removes."""
    is_usable = foreground.mean(dim=(1, 2)) <= encoder.max_foreground_fraction
    counts = foreground[is_usable].sum(dim=0)
    masked, paths = counts * (1 - encoder.motion_mask), (counts * encoder.motion_mask).sign()
    if (masked * _dilate_masks(paths[None], _CONTACT_RADIUS)).sum() > _MAX_CONTACT_FRACTION * masked.sum():
        return "the objects change the background"
    return None
