"""
The three patches of SB3, which gives a features extractor or a VecEnv wrapper no access to its algorithm.

They have no effect on an agent without a component of this package.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.policies import BaseModel

from sb3_lwm.sb3.model_paths import snapshot_world_models

# Each is called when ``learn`` starts, with the algorithm and its callbacks, and may return an additional callback
CallbackFactory = Callable[[BaseAlgorithm, list[BaseCallback]], BaseCallback | None]
_callback_factories: list[CallbackFactory] = []
# The generator state from which each agent's initial weights were drawn; unknown in worker threads, which share the generator
initial_rng_states: WeakKeyDictionary[BaseAlgorithm, th.Tensor | None] = WeakKeyDictionary()


def register_callback_factory(factory: CallbackFactory) -> None:
    if factory not in _callback_factories:
        _callback_factories.append(factory)


def flatten_callbacks(callback: BaseCallback) -> list[BaseCallback]:
    """:return: the callbacks in a CallbackList, at any depth"""
    if isinstance(callback, CallbackList):
        return [leaf for child in callback.callbacks for leaf in flatten_callbacks(child)]
    return [callback]


@functools.cache
def install_sb3_patches() -> None:
    init_callback, setup_lr_schedule = BaseAlgorithm._init_callback, BaseAlgorithm._setup_lr_schedule
    extract_features = BaseModel.extract_features

    @functools.wraps(init_callback)
    def init_callback_with_factories(self: BaseAlgorithm, callback: Any, progress_bar: bool = False) -> BaseCallback:
        combined = init_callback(self, callback, progress_bar)
        added = [created for factory in _callback_factories if (created := factory(self, flatten_callbacks(combined)))]
        if added:
            extra = CallbackList(added)
            extra.init_callback(self)
            combined = CallbackList([combined, extra])
            combined.model = self
        return combined

    # The one method that every algorithm's ``_setup_model`` calls before it builds the policy
    @functools.wraps(setup_lr_schedule)
    def setup_with_world_models(self: BaseAlgorithm) -> None:
        self.policy_kwargs = snapshot_world_models(self.policy_kwargs)
        generator = th.default_generator if self.seed is None else th.Generator().manual_seed(int(self.seed))
        initial_rng_states[self] = generator.get_state() if threading.current_thread() is threading.main_thread() else None
        setup_lr_schedule(self)

    @functools.wraps(extract_features)
    def extract_raw_features(self: BaseModel, obs: Any, features_extractor: Any) -> Any:
        if getattr(features_extractor, "accepts_raw_observations", False):
            return features_extractor(obs, is_preprocessed=False)
        return extract_features(self, obs, features_extractor)

    BaseAlgorithm._init_callback = init_callback_with_factories  # type: ignore[method-assign]
    BaseAlgorithm._setup_lr_schedule = setup_with_world_models  # type: ignore[method-assign]
    BaseModel.extract_features = extract_raw_features  # type: ignore[method-assign]
