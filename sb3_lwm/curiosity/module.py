import copy
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_lwm.common import serialization
from sb3_lwm.common.memory import build_network
from sb3_lwm.common.migrations import check_renamed_hooks, migrate_keys
from sb3_lwm.common.spaces import Tree, get_leaves_by_key
from sb3_lwm.common.validation import get_class_name, get_defaults, resolve_class, split_options
from sb3_lwm.curiosity.base import Bonus
from sb3_lwm.curiosity.disagreement import Disagreement
from sb3_lwm.curiosity.e3b import E3B
from sb3_lwm.curiosity.encoded_batch import EncodedBatch
from sb3_lwm.curiosity.icm import ICM
from sb3_lwm.curiosity.new_values import NewValues
from sb3_lwm.curiosity.normalization import RunningImageMean, RunningRange, RunningRms
from sb3_lwm.curiosity.ride import RIDE
from sb3_lwm.curiosity.rnd import RND
from sb3_lwm.curiosity.visits import FirstVisit, VisitCount, VisitCounter
from sb3_lwm.data import Batch
from sb3_lwm.models import WorldModel
from sb3_lwm.models.scaling import ImageCentering
from sb3_lwm.models.world_model import get_state_arrays, load_state_arrays
from sb3_lwm.objectives import Inverse, OptimizerConfig
from sb3_lwm.training.learner import Learner

BONUSES: dict[str, type[Bonus]] = {
    "icm": ICM,
    "rnd": RND,
    "disagreement": Disagreement,
    "ride": RIDE,
    "e3b": E3B,
    "first_visit": FirstVisit,
    "count": VisitCount,
    "new_values": NewValues,
}
_KIND = "curiosity module"
BonusChoice = str | type[Bonus] | Sequence[str | type[Bonus]]


def resolve_bonuses(bonus: BonusChoice, bonus_kwargs: dict[str, Any] | None) -> tuple[list[type[Bonus]], list[dict[str, Any]]]:
    """:return: the bonuses' classes, and the options of the inverse objective followed by those of each class"""
    choices: Any = bonus if isinstance(bonus, (list, tuple)) else [bonus]
    classes = [resolve_class("bonus", choice, BONUSES, Bonus) for choice in choices]
    if not classes or len(set(classes)) < len(classes):
        raise ValueError(f"bonus must name at least one bonus, without duplicates, but got {bonus}.")
    return classes, split_options(bonus_kwargs, Inverse, *classes)


class Curiosity(nn.Module):
    """
    Bonuses with their training state: the encoder, the inverse model, their networks, the optimizer and the statistics.

    :param model: provides the encoder and the forward model; it is copied
    :param bonus: one or more keys of ``BONUSES``, or subclasses of ``Bonus``
    :param bonus_kwargs: options of those classes, and of the ``Inverse`` objective
    :param learning_rate: for all networks
    """

    def __init__(
        self,
        model: WorldModel,
        bonus: BonusChoice = "icm",
        bonus_kwargs: dict[str, Any] | None = None,
        learning_rate: float = 1e-3,
    ) -> None:
        super().__init__()
        if len(model.latent_shape) > 1:
            raise ValueError(
                f"Curiosity needs a world model whose latent is a vector, but latent_shape is {model.latent_shape}."
            )
        classes, (inverse_options, *options) = resolve_bonuses(bonus, bonus_kwargs)
        self.names = [get_class_name(cls, BONUSES) for cls in classes]
        self.bonus_kwargs = {name: value for group in (inverse_options, *options) for name, value in group.items()}
        self.model = copy.deepcopy(model).set_trainable(True)
        self.inverse = build_network(partial(Inverse, model, **inverse_options))
        self.bonuses: Any = nn.ModuleList(
            build_network(partial(cls, self.model, **kwargs)) for cls, kwargs in zip(classes, options, strict=True)
        )
        self.scales = [RunningRms() for _ in classes]
        # A pretrained encoder keeps the input scaling that it was fitted under
        self.input_statistics: Any = nn.ModuleList(
            RunningImageMean() if isinstance(scaling, ImageCentering) else RunningRange(scaling)
            for scaling in self.model.encoder.scalings
            if model.trained_with is None
        )
        # The optimizer's state is stored by the position of each parameter
        config = OptimizerConfig(learning_rate, max_grad_norm=None)
        self.learner = Learner(self.model, self.inverse, config, parameters=self.parameters())
        # Of the last call
        self.metrics: dict[str, float] = {}
        self.has_data = False
        # The lowest and the highest reward of the env, before any VecNormalize
        self.reward_bounds: tuple[float, float] | None = None
        # The digest and the path of the pretrained model that it was initialized from
        self.origin: dict[str, str | None] | None = None
        # The agent's last observations, as long as the episodic state is that of their episodes
        self.last_observations: Tree | None = None

    def get_unused_options(self) -> dict[str, str]:
        """:return: the options that have no effect with these bonuses, each with the reason"""
        unused: dict[str, str] = {}
        for bonus in self.bonuses:
            unused |= bonus.get_unused_options()
        # A custom bonus may use any network, and may have options of the same names
        if custom_classes := self._get_custom_classes():
            return {
                name: reason for name, reason in unused.items() if all(name not in get_defaults(cls) for cls in custom_classes)
            }
        if "icm" not in self.names:
            unused["forward_weight"] = "without the bonus 'icm'"
        if not any(bonus.uses_latents for bonus in self.bonuses):
            unused["inverse_arch"] = f"with the bonuses {self.names}, which read no latents"
            if not list(self.bonuses.parameters()):
                unused["learning_rate"] = f"with the bonuses {self.names}, which train no network"
        return unused | self.inverse.get_unused_options(self.model)

    @property
    def matches_exact_states(self) -> bool:
        return any(isinstance(bonus, VisitCounter) and bonus.exact for bonus in self.bonuses)

    def _get_custom_classes(self) -> list[type[Bonus]]:
        return [type(bonus) for bonus in self.bonuses if type(bonus) not in BONUSES.values()]

    def prepare_training(self, device: th.device) -> None:
        # Not in the constructor, which also runs when a stored agent is loaded
        for bonus in self.bonuses:
            check_renamed_hooks(bonus, {"forward": "compute_bonus", "forget": "reset_episodic_state"})
        self.to(device)
        # Loading moves the optimizer's state to the parameters' device
        self.learner.optimizer.load_state_dict(self.learner.optimizer.state_dict())

    def reset_episodic_state(self, n_envs: int) -> None:
        for bonus in self.bonuses:
            bonus.reset_episodic_state(n_envs)

    def update_input_scaling(self, observations: Tree) -> None:
        """:param observations: new ones, since a replayed outlier would count as frequent"""
        self.has_data = True
        leaves = get_leaves_by_key(observations).values()
        for statistics, scaling, values in zip(self.input_statistics, self.model.encoder.scalings, leaves, strict=False):
            statistics.update(scaling, values)

    def update_reward_bounds(self, rewards: np.ndarray) -> None:
        values = [*rewards.tolist(), *(self.reward_bounds or ())]
        self.reward_bounds = min(values), max(values)

    def forward(
        self,
        batch: Batch,
        learn: bool = True,
        bonus_indices: Sequence[int] | None = None,
        is_replayed: bool = False,
        raw_observations: Tree | None = None,
    ) -> np.ndarray:
        """
        :param batch: on the CPU
        :param learn: also take one gradient step on ``batch``, from the same forward pass
        :param bonus_indices: the bonuses to compute; by default all
        :param is_replayed: do not update the input scaling
        :param raw_observations: for ``EncodedBatch``
        :return: as (bonuses, transitions), each divided by its running RMS, and finite
        """
        indices = range(len(self.bonuses)) if bonus_indices is None else bonus_indices
        encoded = EncodedBatch(batch, self.model, self.inverse, raw_observations)
        if learn and not is_replayed:
            self.update_input_scaling(encoded.all_observations)
        with th.set_grad_enabled(learn):
            results = {index: self.bonuses[index].compute_bonus(encoded) for index in indices}
            raw_bonuses = {index: result.values.numpy(force=True) for index, result in results.items()}
            losses: dict[str, th.Tensor] = {}
            for result in results.values():
                losses |= {name: losses[name] + loss if name in losses else loss for name, loss in result.losses.items()}
            self.metrics = {f"raw_{self.names[index]}": float(values.mean()) for index, values in raw_bonuses.items()}
            if learn and any(bonus.uses_latents for bonus in self.bonuses):
                inputs = encoded.latents, encoded.next_latents, encoded.actions
                with encoded.use_mixed_precision():
                    losses["inverse"], accuracy = self.inverse.compute_inverse_loss(*inputs)
                self.metrics["inverse_accuracy"] = accuracy.item()
            self.metrics |= {f"{name}_loss": loss.item() for name, loss in losses.items()}
            if non_finite := [name for name, value in self.metrics.items() if not math.isfinite(value)]:
                warnings.warn(
                    f"The curiosity metrics {non_finite} are not finite: the intrinsic reward is 0 for this batch of "
                    f"{len(batch)}, and the module does not train on it.",
                    stacklevel=2,
                )
                return np.zeros((len(indices), len(batch)), dtype=np.float32)
            if learn and losses:
                self.learner.minimize_loss(th.stack(list(losses.values())).sum())
        normalized = [
            self.scales[index](values, update=learn or self.bonuses[index].is_episodic)
            for index, values in raw_bonuses.items()
        ]
        return np.array(normalized, dtype=np.float32).reshape(len(indices), len(batch))

    def __reduce__(self) -> tuple[Callable[..., Curiosity], tuple[Any, ...]]:
        # The model, custom classes and their options are arguments, so that pickle imports what they need
        arrays = serialization.add_key_prefix(
            "weights", {name: array for name, array in get_state_arrays(self).items() if not name.startswith("model.")}
        )
        arrays |= {f"weights/scales.{index}.totals": scale.totals for index, scale in enumerate(self.scales)}
        arrays |= self.learner.state_dict()
        header = {
            "bonuses": self.names,
            "learning_rate": self.learner.optimizer.param_groups[0]["lr"],
            "origin": self.origin,
            "has_data": self.has_data,
            "reward_bounds": self.reward_bounds,
        }
        data = serialization.Contents(_KIND, header, arrays).to_bytes()
        return _unpickle, (data, self.model, self._get_custom_classes(), self.bonus_kwargs)


def _unpickle(
    data: bytes, model: WorldModel, custom_classes: list[type[Bonus]], bonus_kwargs: dict[str, Any] | None = None
) -> Curiosity:
    """Agent zips name this function. Up to format version 2, ``bonus_kwargs`` is in the header."""
    _, header, arrays = serialization.read_contents(data, _KIND)
    custom = {get_class_name(cls, BONUSES): cls for cls in custom_classes}
    with th.random.fork_rng(devices=[]):
        curiosity = Curiosity(
            model,
            [custom.get(name, name) for name in header["bonuses"]],
            header.get("bonus_kwargs", bonus_kwargs),
            header["learning_rate"],
        )
    curiosity.origin, curiosity.has_data = header.get("origin"), header.get("has_data", True)
    curiosity.reward_bounds = header.get("reward_bounds")
    initial = get_state_arrays(curiosity)
    weights = migrate_keys(serialization.select_by_prefix("weights", arrays), initial)
    load_state_arrays(curiosity, {name: weights.get(name, array) for name, array in initial.items()})
    for index, scale in enumerate(curiosity.scales):
        # Up to format version 2 there is no count of nonzero values, and resize repeats the count
        scale.totals = np.resize(weights[f"scales.{index}.totals"], 3)
    curiosity.learner.load_state_dict(arrays)
    return curiosity
