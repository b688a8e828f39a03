from weakref import WeakSet

import torch as th
from sb3_contrib import TRPO

from sb3_lwm.data import Step
from sb3_lwm.sb3.attributes import FINE_TUNING, FineTuningState
from sb3_lwm.sb3.callbacks.encoder import EncoderCallback
from sb3_lwm.sb3.extractor import WorldModelExtractor, convert_frozen_parameters_to_buffers
from sb3_lwm.sb3.steps import get_current_step

# An optimizer outlives the callback of one ``learn`` call
_hooked_optimizers: WeakSet[th.optim.Optimizer] = WeakSet()


class FineTuningCallback(EncoderCallback):
    """Applies the extractors' ``warmup_steps`` and ``lr_scale``."""

    def __init__(self, extractors: dict[str, WorldModelExtractor]) -> None:
        super().__init__(extractors)
        self.state: FineTuningState = {}
        # Without the extractors of target networks, which are in no optimizer
        self.optimized_extractors: dict[str, WorldModelExtractor] = {}
        self.trust_region_scaler = _UpdateScaler([])

    def _init_callback(self) -> None:
        super()._init_callback()
        self._check_buffer_holds_observations()
        self.state = {"steps": 0, "models": {}, "optimizer_states": {}}
        self.state.update(FINE_TUNING.get(self.model) or {})
        FINE_TUNING.set(self.model, self.state)
        self._update_warmup_flags()
        for optimizer in self.optimizers:
            parameters = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            extractors = {
                name: extractor
                for name, extractor in self.extractors.items()
                if not parameters.isdisjoint(extractor.encoder.parameters())
            }
            self.optimized_extractors |= extractors
            if not isinstance(self.model, TRPO):
                _scale_optimizer_steps(optimizer, list(extractors.values()))
        if isinstance(self.model, TRPO):
            # It differentiates with respect to every parameter, and its line search writes them without an optimizer
            for extractor in self.extractors.values():
                convert_frozen_parameters_to_buffers(extractor.encoder)
            self.trust_region_scaler = _UpdateScaler(list(self.optimized_extractors.values()))

    def _update_warmup_flags(self) -> None:
        for extractor in self.extractors.values():
            extractor.warming_up = self.state["steps"] <= extractor.warmup_steps

    def _on_rollout_start(self) -> None:
        self.trust_region_scaler.rescale_update()

    def _on_step(self) -> bool:
        self.state["steps"] += self.training_env.num_envs
        self._record_step(get_current_step(self))
        return True

    def _record_step(self, step: Step) -> None:
        """:param step: validated"""

    def _on_rollout_end(self) -> None:
        self._update_warmup_flags()
        self.trust_region_scaler.store_parameters()

    def _on_training_end(self) -> None:
        self.trust_region_scaler.rescale_update()
        for extractor in self.extractors.values():
            extractor.warming_up = False


class _UpdateScaler:
    """
    Multiplies the change of each encoder's parameters by its ``lr_scale``, which equals a scaled learning rate. The
    optimizer keeps the layout that ``load`` expects, and SB3's schedule, which overwrites every group's rate, still applies.
    """

    def __init__(self, extractors: list[WorldModelExtractor]) -> None:
        self.extractors = extractors
        self.previous: list[tuple[th.Tensor, th.Tensor, float]] = []

    def store_parameters(self) -> None:
        self.previous = [
            (parameter, parameter.detach().clone(), extractor.lr_scale)
            for extractor in self.extractors
            if extractor.lr_scale != 1
            for parameter in extractor.encoder.parameters()
        ]

    def rescale_update(self) -> None:
        while self.previous:
            parameter, previous, scale = self.previous.pop()
            parameter.detach().lerp_(previous, 1 - scale)


def _scale_optimizer_steps(optimizer: th.optim.Optimizer, extractors: list[WorldModelExtractor]) -> None:
    if optimizer not in _hooked_optimizers:
        _hooked_optimizers.add(optimizer)
        scaler = _UpdateScaler(extractors)
        optimizer.register_step_pre_hook(lambda *_: scaler.store_parameters())
        optimizer.register_step_post_hook(lambda *_: scaler.rescale_update())
