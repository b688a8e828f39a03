from dataclasses import dataclass
from typing import Annotated, Any

from gymnasium import spaces
from pydantic import Field

from sb3_lwm.common.validation import NonNegativeFloat, PositiveFloat, PositiveInt, UnitInterval


@dataclass(frozen=True)
class ImaginationConfig:
    """
    The hyperparameters of learning in imagination. A round refits the model, and then updates the actor and the critic.

    :param update_ratio: multiplies the gradient steps of each round, which trades computing time for real steps
    :param reward_free: ignore the env's reward and seek only novelty, in order to collect diverse transitions
    :param warmup_steps: random steps before the first round; by default 50 per input of the model, from 200 to 2,000
    :param max_round_steps: between two rounds. Early rounds take a twelfth of the steps so far, or a quarter of the warm-up.
    :param model_updates: gradient steps on the world model per round
    :param policy_updates: gradient steps on the actor and the critic per round
    :param recent_fraction: of each batch that is drawn from the newest eighth of the data
    :param rare_start_fraction: of the rollouts' real start states that are drawn by a high reward, and again by an early step
    :param horizon: steps of an imagined rollout; by default 8, or 12 where episodes terminate, since a fall takes time
    :param n_rollouts: per gradient step
    :param continuation_probability: that a rollout continues from the end of the last one, and not from a real state
    :param td_lambda: of the lambda-return
    :param learning_rate: of the actor and the critic
    :param actor_weight_decay: keeps the actor's units from saturating
    :param averaging_rate: the weight of each round's actor in the policy, a moving average of them
    :param critic_dim: units in each of the critic's two hidden layers
    :param tau: Polyak coefficient of the target critic
    :param action_std: of the exploration noise on continuous actions that range from -1 to 1
    :param target_entropy: of discrete actions, as a fraction of a uniform policy's
    :param target_power: the mean square of continuous actions above which their cost rises. Saturated actions drive the env
        into states that the model predicts poorly, and into local optima.
    :param max_action_cost: the limit of that cost's weight for each action dimension, in standard deviations of the reward.
        With few dimensions, the data soon covers the extreme actions.
    :param disagreement_penalty: in standard deviations of the reward, for each multiple by which the members disagree more
        than on real steps
    :param terminal_horizon_factor: multiplies the agent's horizon 1 / (1 - gamma) where episodes terminate. Under a short
        horizon, high rewards that lead to a termination are a local optimum.
    :param horizon_ramp_steps: real steps over which that factor grows from 1. A long horizon from the start makes the policy
        so cautious that a legged robot only stands.
    :param termination_sharpness: multiplies the termination logits. The gradient of a return cannot see a sharp boundary.
    :param handover_updates: gradient steps that fit each of the algorithm's critics before it takes over
    :param guard_ratio: the real steps after the hand-over during which ``UpdateGuard`` limits the actor's updates, as a
        multiple of those before it; 0 disables it
    """

    update_ratio: PositiveFloat = 1.0
    reward_free: bool = False
    warmup_steps: PositiveInt | None = None
    max_round_steps: PositiveInt = 256
    model_updates: PositiveInt = 140
    policy_updates: PositiveInt = 40
    recent_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.3
    rare_start_fraction: UnitInterval = 0.25
    horizon: PositiveInt | None = None
    n_rollouts: PositiveInt = 96
    continuation_probability: UnitInterval = 0.7
    td_lambda: UnitInterval = 0.9
    learning_rate: PositiveFloat = 1.5e-3
    actor_weight_decay: NonNegativeFloat = 0.1
    averaging_rate: Annotated[float, Field(gt=0, le=1)] = 0.3
    critic_dim: PositiveInt = 128
    tau: UnitInterval = 0.15
    action_std: PositiveFloat = 0.25
    target_entropy: UnitInterval = 0.35
    target_power: PositiveFloat = 0.4
    max_action_cost: NonNegativeFloat = 0.05
    disagreement_penalty: NonNegativeFloat = 0.05
    terminal_horizon_factor: Annotated[float, Field(ge=1)] = 3.0
    horizon_ramp_steps: PositiveInt = 20_000
    termination_sharpness: PositiveFloat = 0.8
    handover_updates: PositiveInt = 1000
    guard_ratio: NonNegativeFloat = 9.0


# A greedy choice flips on the smallest error of the values. It needs a wider margin from terminations, and a closer fit on
# the real states near them.
_DISCRETE_ACTION_DEFAULTS: dict[str, Any] = {
    "termination_sharpness": 0.5,
    "horizon_ramp_steps": 1,
    "rare_start_fraction": 0.0,
    "continuation_probability": 0.0,
    "actor_weight_decay": 0.0,
    "policy_updates": 50,
}


def get_action_defaults(action_space: spaces.Space) -> dict[str, Any]:
    """:return: the options whose defaults differ for this action space"""
    return {} if isinstance(action_space, spaces.Box) else _DISCRETE_ACTION_DEFAULTS
