"""Latent world models, planning and curiosity for Stable-Baselines3. Importing it registers the Lwm envs."""

import wrapt

from sb3_lwm import envs
from sb3_lwm.data import Transitions
from sb3_lwm.models import WorldModel
from sb3_lwm.sb3.agent_models import get_world_model
from sb3_lwm.sb3.callbacks.curiosity import CuriosityCallback
from sb3_lwm.sb3.callbacks.encoder_factory import create_encoder_callback
from sb3_lwm.sb3.callbacks.imagination import ImaginationCallback, end_stale_suspension
from sb3_lwm.sb3.callbacks.pretrain import PretrainCallback
from sb3_lwm.sb3.callbacks.vec_curiosity import VecCuriosity, create_curiosity_callback
from sb3_lwm.sb3.collect import collect_transitions
from sb3_lwm.sb3.dueling import DuelingQRDQNPolicy
from sb3_lwm.sb3.export import ExportablePolicy
from sb3_lwm.sb3.extractor import PlainExtractor, WorldModelExtractor
from sb3_lwm.sb3.frame_buffer import FrameReplayBuffer
from sb3_lwm.sb3.imagination_env import ImaginationVecEnv
from sb3_lwm.sb3.patches import install_sb3_patches, register_callback_factory
from sb3_lwm.sb3.planner import LatentPlanner
from sb3_lwm.sb3.rebuild import to_real_agent
from sb3_lwm.sb3.standardization import StandardizingExtractor
from sb3_lwm.training.learner import PretrainingError
from sb3_lwm.training.pretraining import pretrain
from sb3_lwm.zoo.patches import install_zoo_patches
from sb3_lwm.zoo.search_space import SearchSpace

# On import, because an agent needs the patches before it builds its extractor, and unpickling calls no constructor
install_sb3_patches()
register_callback_factory(create_encoder_callback)
register_callback_factory(create_curiosity_callback)
register_callback_factory(end_stale_suspension)
# The Zoo is slow to import, so it is patched only once it is imported, before or after this package
wrapt.register_post_import_hook(install_zoo_patches, "rl_zoo3.exp_manager")

__all__ = [
    "CuriosityCallback",
    "DuelingQRDQNPolicy",
    "ExportablePolicy",
    "FrameReplayBuffer",
    "ImaginationCallback",
    "ImaginationVecEnv",
    "LatentPlanner",
    "PlainExtractor",
    "PretrainCallback",
    "PretrainingError",
    "SearchSpace",
    "StandardizingExtractor",
    "Transitions",
    "VecCuriosity",
    "WorldModel",
    "WorldModelExtractor",
    "collect_transitions",
    "envs",
    "get_world_model",
    "pretrain",
    "to_real_agent",
]
