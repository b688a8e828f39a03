"""What ``PretrainCallback`` chooses from the spaces and the data when it is given no option of the model."""

from dataclasses import dataclass
from typing import Any

from gymnasium import spaces

from sb3_lwm.common.spaces import count_features, get_leaves_by_key, is_large_image, is_planar
from sb3_lwm.common.validation import resolve_class
from sb3_lwm.data import TransitionStore
from sb3_lwm.models.frames import find_frame_channels, get_image_keys
from sb3_lwm.objectives import OBJECTIVES, Objective
from sb3_lwm.sb3.keypoint_check import find_keypoint_obstacle

_IMAGE_STEPS, _STEPS_PER_INPUT, _MIN_VECTOR_STEPS, _MAX_VECTOR_STEPS = 4000, 100, 1000, 3000
_MAX_VECTOR_SIZE = 512
_ENSEMBLE_UPDATES, _CONTRASTIVE_UPDATES = 1500, 1000
_MOTION_UPDATES, _MOTION_BATCH_SIZE = 300, 64


@dataclass(frozen=True)
class Method:
    """
    The objective and the options of one pretraining.

    :param extractor_kwargs: None if the policy keeps reading observations, and is pretrained inside the model instead
    :param reason: why the data led to this method; None if the arguments did
    """

    objective: str | type[Objective]
    pretrain_kwargs: dict[str, Any]
    extractor_kwargs: dict[str, Any] | None
    reason: str | None = None

    @property
    def objective_class(self) -> type[Objective]:
        return resolve_class("objective", self.objective, OBJECTIVES, Objective)

    @property
    def model_kwargs(self) -> dict[str, Any]:
        return self.pretrain_kwargs.get("model_kwargs") or {}


def is_vector_space(space: spaces.Space) -> bool:
    return not any(map(is_planar, get_leaves_by_key(space).values())) and count_features(space) <= _MAX_VECTOR_SIZE


def get_default_step_count(observation_space: spaces.Space, action_space: spaces.Space) -> int:
    if not is_vector_space(observation_space):
        return _IMAGE_STEPS
    n_inputs = count_features(observation_space) + spaces.flatdim(action_space)
    return min(max(_STEPS_PER_INPUT * n_inputs, _MIN_VECTOR_STEPS), _MAX_VECTOR_STEPS)


def select_method(data: TransitionStore) -> Method:
    if is_vector_space(data.observation_space):
        # Features that are fitted to a random policy's vectors save no steps, and often cost some
        return Method("ensemble", {"n_updates": min(2 * len(data), _ENSEMBLE_UPDATES)}, None, "the observations are vectors")
    keys = get_image_keys(data.observation_space)
    leaves = get_leaves_by_key(data.observation_space)
    if not keys or not all(is_large_image(leaves[key]) and find_frame_channels(data, key) for key in keys):
        reason = (
            "an image is small, or holds no grayscale or RGB frames"
            if keys
            else "the observations are large, and no 8-bit images"
        )
        return Method("contrastive", {"n_updates": min(len(data), _CONTRASTIVE_UPDATES)}, {"frozen": False}, reason)
    if obstacle := find_keypoint_obstacle(data):
        options = dict(model_kwargs={"encoder": "motion"}, objective_kwargs={"loss": "infonce"}, batch_size=_MOTION_BATCH_SIZE)
        return Method("contrastive", options | {"n_updates": min(len(data), _MOTION_UPDATES)}, {"frozen": False}, obstacle)
    return Method("keypoints", {}, {}, "held-out frames show few objects on a still background")
