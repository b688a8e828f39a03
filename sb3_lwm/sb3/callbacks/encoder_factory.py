"""Selects the callback that an agent with a WorldModelExtractor needs."""

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_lwm.sb3.algorithms import is_off_policy
from sb3_lwm.sb3.callbacks.fine_tuning import FineTuningCallback
from sb3_lwm.sb3.callbacks.frozen_encoder import FrozenEncoderCallback
from sb3_lwm.sb3.callbacks.model_updates import ModelUpdateCallback
from sb3_lwm.sb3.callbacks.vec_curiosity import has_intrinsic_reward
from sb3_lwm.sb3.extractor import get_extractors


def create_encoder_callback(algorithm: BaseAlgorithm, callbacks: list[BaseCallback]) -> BaseCallback | None:
    extractors = get_extractors(algorithm)
    if not extractors:
        return None
    if any(extractor.model_updates for extractor in extractors.values()):
        return ModelUpdateCallback(extractors)
    if not all(extractor.frozen for extractor in extractors.values()):
        return FineTuningCallback(extractors)
    # Curiosity recomputes its bonus from the replay buffer's observations
    return FrozenEncoderCallback(extractors, is_off_policy(algorithm) and has_intrinsic_reward(algorithm, callbacks))
