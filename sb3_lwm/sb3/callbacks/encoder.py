"""The base of the callbacks that ``create_encoder_callback`` adds to an agent with a WorldModelExtractor."""

import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space

from sb3_lwm.common.spaces import get_leaves_by_key
from sb3_lwm.planning.search import check_search_options
from sb3_lwm.sb3.algorithms import apply_pretraining_normalization, check_algorithm, is_off_policy
from sb3_lwm.sb3.buffers import holds_latents
from sb3_lwm.sb3.extractor import WorldModelExtractor
from sb3_lwm.sb3.steps import check_initial_observations


class EncoderCallback(BaseCallback):
    """
    Checks the agent against its world models, and applies their VecNormalize statistics.

    :param extractors: by module name
    """

    def __init__(self, extractors: dict[str, WorldModelExtractor]) -> None:
        super().__init__()
        self.extractors = extractors

    @property
    def optimizers(self) -> list[th.optim.Optimizer]:
        candidates = (getattr(module, "optimizer", None) for module in self.model.policy.modules())
        return [optimizer for optimizer in candidates if optimizer is not None]

    @property
    def buffer_name(self) -> str:
        return "replay_buffer" if is_off_policy(self.model) else "rollout_buffer"

    def _init_callback(self) -> None:
        check_algorithm(self.model, "WorldModelExtractor")
        for extractor in self.extractors.values():
            if extractor.search or extractor.model_updates:
                extractor.world_model.check_spaces(action_space=self.model.action_space)
            # Not in the constructor, because a trained agent that was saved with such an option must still load
            if isinstance(extractor.options["plan"], dict) and not self.model.num_timesteps and not self.model._n_updates:
                check_search_options(extractor.world_model, extractor.options["plan"])
            apply_pretraining_normalization(self.model, extractor.world_model)
        self._check_image_scaling()
        check_initial_observations(self.training_env, self.model._last_obs, "training")
        for optimizer in self.optimizers:
            # Fused Adam is faster, but has another state layout. An explicit foreach or fused takes precedence.
            if type(optimizer) is th.optim.Adam and not optimizer.state:
                for group in optimizer.param_groups:
                    group["fused"] = not group["foreach"] if group["fused"] is None else group["fused"]

    def _check_image_scaling(self) -> None:
        policy = self.model.policy
        for name, extractor in self.extractors.items():
            is_direct = extractor.accepts_raw_observations and isinstance(
                policy.get_submodule(name.rpartition(".")[0]), BaseModel
            )
            has_images = any(map(is_image_space, get_leaves_by_key(extractor.world_model.observation_space).values()))
            if has_images and not is_direct and not policy.normalize_images:
                raise ValueError(
                    f"WorldModelExtractor.forward of {name} needs images scaled to [0, 1], but normalize_images=False. "
                    "Remove it from policy_kwargs."
                )

    def _check_buffer_holds_observations(self) -> None:
        if holds_latents(getattr(self.model, self.buffer_name)):
            raise ValueError(
                f"The {self.buffer_name} holds latents, but this agent needs observations, because it fine-tunes, has "
                "curiosity, or does not read one frozen encoder directly. Fill the buffer with cache=False."
            )
