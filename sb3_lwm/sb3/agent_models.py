"""An agent's world model, and new data in that model's spaces."""

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_lwm.data import TransitionStore
from sb3_lwm.models import WorldModel
from sb3_lwm.sb3.attributes import FINE_TUNING, IMAGINATION, WORLD_MODEL
from sb3_lwm.sb3.collect import collect_transitions
from sb3_lwm.sb3.extractor import get_extractors
from sb3_lwm.sb3.state_converter import StateConverter


def get_world_model(agent: BaseAlgorithm) -> WorldModel:
    """
    :return: the model of ``ImaginationCallback`` if the agent has one; otherwise that of its ``WorldModelExtractor`` or of
        ``PretrainCallback``. An encoder that is fine-tuned without ``model_updates`` no longer fits its dynamics, so that
        model is returned as it was pretrained.
    :raises ValueError: if the agent has none
    """
    if (trainer := IMAGINATION.get(agent)) is not None:
        return trainer.model
    for name, extractor in get_extractors(agent).items():
        return (FINE_TUNING.get(agent) or {}).get("models", {}).get(name, extractor.world_model)
    if (model := WORLD_MODEL.get(agent)) is None:
        raise ValueError(
            f"This {type(agent).__name__} agent has no world model. Train it with ImaginationCallback, PretrainCallback or a "
            "WorldModelExtractor."
        )
    return model


def collect_agent_transitions(agent: BaseAlgorithm, n_steps: int, seed: int) -> TransitionStore:
    """:return: steps of the agent's policy on its env, as ``get_world_model`` reads them"""
    venv: VecEnv = agent.get_env()  # type: ignore[assignment]
    data = collect_transitions(venv, n_steps, policy=agent, seed=seed)
    extractor = next(iter(get_extractors(agent).values()), None)
    if extractor is not None and IMAGINATION.get(agent) is None:
        return data
    converter = StateConverter(agent, extractor)
    return converter.convert_transitions(data, get_world_model(agent).observation_space)
