"""The support of a model's training data. Planning and imagination do not trust the model outside it."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_lwm.common.spaces import get_choice_sizes

# Each side of the latent range is widened by this fraction of it, since the range comes from a finite sample
_LATENT_MARGIN = 0.25
MASK_WEIGHT_NAMES = ("mask_hidden_weight", "mask_hidden_bias", "mask_output_weight", "mask_output_bias")
_BUFFER_NAMES = ("reward_range", "latent_range", "has_terminations", *MASK_WEIGHT_NAMES)


class DataSupport(nn.Module):
    """
    The range of the data's rewards and latents, whether it has terminations, and a classifier of its action masks. A buffer
    that is None restricts nothing, as in a model that ``pretrain`` has not fitted.
    """

    # (2,), in the env's units
    reward_range: th.Tensor | None
    # (2, latent_dim)
    latent_range: th.Tensor | None
    # 0 or 1
    has_terminations: th.Tensor | None

    def __init__(self) -> None:
        super().__init__()
        for name in _BUFFER_NAMES:
            self.register_buffer(name, None)
        # Follows ``to``, so that loading knows the device while all other buffers are None
        self.register_buffer("device_marker", th.zeros(0), persistent=False)

    def _load_from_state_dict(self, state_dict: dict[str, th.Tensor], prefix: str, *args: Any) -> None:
        # The state dict determines which buffers exist
        device = self.get_buffer("device_marker").device
        for name in _BUFFER_NAMES:
            stored = state_dict.get(prefix + name)
            setattr(self, name, None if stored is None else th.empty_like(stored, device=device))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extend_ranges(self, rewards: th.Tensor, latents: th.Tensor) -> None:
        """Widen the ranges to include these samples. Spatial latents are bits, and need no range."""
        self.reward_range = _extend_range(self.reward_range, rewards)
        if latents.ndim == 2:
            self.latent_range = _extend_range(self.latent_range, latents)

    def clamp_rewards(self, rewards: th.Tensor) -> th.Tensor:
        return rewards if self.reward_range is None else rewards.clamp(*self.reward_range)

    def compute_termination_probabilities(self, logits: th.Tensor) -> th.Tensor:
        # Where steps cost reward, a planner would otherwise seek the states for which D errs
        return logits.sigmoid() if self.has_terminations is None else logits.sigmoid() * self.has_terminations

    def get_latent_bounds(self, sources: th.Tensor) -> tuple[th.Tensor, th.Tensor] | None:
        """:return: bounds for the successors of ``sources``. From a real state outside the range, none may lie further out."""
        if self.latent_range is None:
            return None
        low, high = self.latent_range
        margin = _LATENT_MARGIN * (high - low)
        return th.minimum(low - margin, sources), th.maximum(high + margin, sources)

    @property
    def has_action_masks(self) -> bool:
        return self.mask_output_bias is not None

    def predict_action_masks(self, latents: th.Tensor, action_space: spaces.Space) -> np.ndarray:
        """:return: masks in MaskablePPO's layout, with a legal value for every entry of the action"""
        logits = compute_mask_logits(latents, *(getattr(self, name) for name in MASK_WEIGHT_NAMES))
        entries = logits.split(get_choice_sizes(action_space), dim=1)
        return th.cat([entry >= entry.amax(dim=1, keepdim=True).clamp(max=0) for entry in entries], dim=1).cpu().numpy()


def compute_mask_logits(
    latents: th.Tensor, hidden_weight: th.Tensor, hidden_bias: th.Tensor, output_weight: th.Tensor, output_bias: th.Tensor
) -> th.Tensor:
    latents = latents.to(hidden_weight)
    if latents.ndim == 2:
        hidden = F.linear(latents, hidden_weight, hidden_bias)
    else:
        # Pooled over the cells, so that the size of the map does not matter
        hidden = F.conv2d(latents, hidden_weight, hidden_bias, padding=1).amax(dim=(2, 3))
    return F.linear(F.silu(hidden), output_weight, output_bias)


def _extend_range(bounds: th.Tensor | None, samples: th.Tensor) -> th.Tensor:
    return th.stack((samples if bounds is None else th.cat([bounds, samples])).aminmax(dim=0))
