import torch as th
from gymnasium import spaces

from sb3_lwm.common.spaces import Tree, get_choice_sizes, get_leaves_by_key
from sb3_lwm.models.encoder import Encoder


class IdentityEncoder(Encoder):
    """The observation as a vector of raw floats, one-hots and bits, in sorted key order. It has no parameters."""

    uses_scaling = False

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__()
        group_sizes: list[int] = []
        for space in get_leaves_by_key(observation_space).values():
            is_one_hot = isinstance(space, (spaces.Discrete, spaces.MultiDiscrete))
            group_sizes += get_choice_sizes(space) if is_one_hot else [1] * spaces.flatdim(space)
        self.latent_shape, self.group_sizes = (sum(group_sizes),), tuple(group_sizes)

    def forward(self, inputs: Tree) -> th.Tensor:
        return th.cat([leaf.flatten(1) for leaf in get_leaves_by_key(inputs).values()], dim=1)
