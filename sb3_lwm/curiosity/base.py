from dataclasses import dataclass, field
from typing import ClassVar

import torch as th
from torch import nn

from sb3_lwm.curiosity.encoded_batch import EncodedBatch
from sb3_lwm.models import WorldModel

# An agent of format version 2 pickles this name if a bonus that it stores by value is annotated with it
Encoded = EncodedBatch


@dataclass(frozen=True)
class BonusResult:
    """
    :param values: the raw bonus of each transition, nonnegative, as (transitions,)
    :param losses: named scalars that train the bonus's networks, each logged as ``curiosity/<name>_loss``
    """

    values: th.Tensor
    losses: dict[str, th.Tensor] = field(default_factory=dict)


class Bonus(nn.Module):
    """One type of intrinsic reward. A subclass's constructor takes the world model, and then its options."""

    # An episodic bonus gets each step of each env once, in order. A lifelong one may get any transitions.
    is_episodic: ClassVar[bool] = False
    # Whether it reads the latents. The encoder is then trained through the inverse model.
    uses_latents: bool = True

    def __init__(self, model: WorldModel) -> None:
        super().__init__()

    def compute_bonus(self, batch: EncodedBatch) -> BonusResult:
        raise NotImplementedError(f"{type(self).__name__} must override compute_bonus(batch), and return a BonusResult.")

    def reset_episodic_state(self, n_envs: int) -> None:
        """Called when all envs start new episodes. ``batch.dones`` marks the end of a single episode."""

    def get_unused_options(self) -> dict[str, str]:
        """:return: the options that have no effect on this model or with the other options, each with the reason"""
        return {}
