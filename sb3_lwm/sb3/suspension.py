"""Suspending an algorithm's own updates and choosing its actions, by overriding methods on that one instance."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_lwm.common.spaces import is_exporting
from sb3_lwm.sb3.algorithms import is_off_policy

_OVERRIDDEN = ("train", "_sample_action", "_excluded_save_params")


class Suspension:
    """
    The algorithm continues collecting, logging and calling its callbacks. Nothing of this is saved with it.

    :param select_actions: gives the next actions, in the env's units
    """

    def __init__(self, algorithm: BaseAlgorithm, select_actions: Callable[[], np.ndarray]) -> None:
        self.algorithm, self.select_actions = algorithm, select_actions
        self._hook: th.utils.hooks.RemovableHandle | None = None
        excluded = [*algorithm._excluded_save_params(), *_OVERRIDDEN]
        # First, so that no interrupt can save the others
        vars(algorithm)["_excluded_save_params"] = lambda: list(excluded)
        vars(algorithm)["train"] = self.skip_training
        if is_off_policy(algorithm):
            vars(algorithm)["_sample_action"] = self._sample_action

    def skip_training(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _sample_action(self, *args: Any) -> tuple[np.ndarray, np.ndarray]:
        actions = self.select_actions()
        is_continuous = isinstance(self.algorithm.action_space, spaces.Box)
        return actions, self.algorithm.policy.scale_action(actions) if is_continuous else actions

    def override_next_action(self) -> None:
        """An on-policy algorithm samples from its policy unless this is called before the step."""
        if self._hook is None and not is_off_policy(self.algorithm):
            self._hook = self.algorithm.policy.register_forward_hook(self._replace_actions)

    def _replace_actions(self, policy: Any, inputs: Any, outputs: tuple[th.Tensor, ...]) -> tuple[th.Tensor, ...] | None:
        # Another callback may call the policy too
        if th.is_grad_enabled() or is_exporting() or len(outputs[0]) != self.algorithm.n_envs:
            return None
        self._remove_hook()
        actions = self.select_actions()
        return th.as_tensor(policy.scale_action(actions) if policy.squash_output else actions).to(outputs[0]), *outputs[1:]

    def _remove_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None


def end_suspension(algorithm: BaseAlgorithm) -> None:
    """Does nothing for an algorithm that is not suspended."""
    suspension = getattr(vars(algorithm).get("train"), "__self__", None)
    if isinstance(suspension, Suspension):
        suspension._remove_hook()
        for name in _OVERRIDDEN:
            vars(algorithm).pop(name, None)
