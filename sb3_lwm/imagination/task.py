from dataclasses import dataclass
from typing import NamedTuple

import torch as th

from sb3_lwm.models.ensemble import EnsembleDynamics

# Disagreement needs every member's prediction, so one step stands for this many
_DISAGREEMENT_INTERVAL = 4
# In multiples of the disagreement on real steps
_MAX_EXCESS_DISAGREEMENT = 4.0


class Outcome(NamedTuple):
    rewards: th.Tensor
    discounts: th.Tensor


@dataclass(frozen=True)
class ImaginedTask:
    """
    What the actor maximizes during one round.

    :param real_disagreement: the mean standard deviation among the members on real steps
    :param novelty_weight: of the members' disagreement as an intrinsic reward, as in Plan2Explore (https://arxiv.org/abs/2005.05960)
    :param reward_weight: beside a ``novelty_weight``, of the env's reward in its standard deviations
    """

    dynamics: EnsembleDynamics
    horizon: int
    gamma: float
    termination_sharpness: float
    max_action_cost: float
    disagreement_penalty: float
    real_disagreement: float
    novelty_weight: float
    reward_weight: float

    @property
    def seeks_novelty(self) -> bool:
        return self.novelty_weight > 0

    @property
    def reward_scale(self) -> th.Tensor:
        return th.ones_like(self.dynamics.reward_std) if self.seeks_novelty else self.dynamics.reward_std

    def clip_values(self, values: th.Tensor) -> th.Tensor:
        """
        Clip to the range of possible returns, with a straight-through gradient. An overestimate then cannot feed itself, and
        neither an underestimate nor a penalty makes a termination attractive.
        """
        if self.seeks_novelty or self.gamma == 1:
            return values
        low, high = self.dynamics.reward_bounds / (1 - self.gamma)
        return values + (values.clamp(low.clamp(max=0), high.clamp(min=0)) - values).detach()

    def predict_outcome(self, states: th.Tensor, actions: th.Tensor, next_states: th.Tensor) -> Outcome:
        _, rewards, termination_logits = self.dynamics.predict_outcome(states, actions, next_states)
        if self.seeks_novelty:
            # Near 0 on real steps, so that it gives no reason to seek or avoid a termination
            novelty = self._compute_disagreement_ratios(states, actions).log()
            rewards = self.reward_weight * rewards / self.dynamics.reward_std + self.novelty_weight * novelty
        return Outcome(rewards, self.gamma * (-self.termination_sharpness * termination_logits).sigmoid())

    def _compute_disagreement_ratios(self, states: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return (self.dynamics.compute_disagreement(states, actions) + 1e-12).sqrt() / (self.real_disagreement + 1e-12)

    def compute_penalties(self, states: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """
        The cost of leaving the data, where the model's errors could be exploited (MOPO, https://arxiv.org/abs/2005.13239).

        :param states: (time, batch, features)
        """
        if self.seeks_novelty or not self.disagreement_penalty:
            return states.new_zeros(states.shape[:2])
        steps = th.arange(0, len(states), _DISAGREEMENT_INTERVAL) + th.randint(_DISAGREEMENT_INTERVAL, ())
        steps = steps.clamp(max=len(states) - 1)
        ratios = self._compute_disagreement_ratios(states[steps].detach(), actions[steps].detach())
        penalties = self.disagreement_penalty * self.reward_scale * (ratios - 1).clamp(0, _MAX_EXCESS_DISAGREEMENT)
        return penalties.repeat_interleave(_DISAGREEMENT_INTERVAL, dim=0)[: len(states)]
