"""An encoder on a pretrained vision backbone from timm."""

import itertools
from collections import OrderedDict
from pathlib import Path
from typing import Any, Self

import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_lwm.common.serialization import PathLike
from sb3_lwm.common.spaces import hash_rows, is_exporting
from sb3_lwm.common.validation import PositiveInt
from sb3_lwm.models.frames import ChannelCount, FrameEncoder

# Frames per forward pass, which bounds the memory of its activations
_CHUNK_SIZE = 16
# Enough for the frames that consecutive stacks share
_DEFAULT_CACHE_SIZE = 1024
# In standard deviations of the first principal component
_LATENT_BOUND = 4.0


def _import_timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise ImportError("A backbone needs timm. In a clone of sb3_lwm, run: pip install '.[timm]'") from error
    return timm


def _load_pretrained(backbone: PathLike) -> tuple[nn.Module, dict[str, Any]]:
    """:return: the network, and the ``architecture`` that rebuilds it offline"""
    timm, name = _import_timm(), str(backbone)
    if (directory := Path(name).expanduser()).is_dir():
        name = f"local-dir:{directory}"
    elif ":" not in name and not timm.is_model(name):
        if name.count("/") != 1 or name.startswith(("/", ".", "~")):
            raise ValueError(f"backbone={name!r} is no directory, no model of timm.list_pretrained(), and no Hub repository.")
        name = f"hf-hub:{name}"
    try:
        # Also while the model is built on the meta device
        with th.device("cpu"):
            network = timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:
        # Those of the Hub client, of the file formats, and of timm
        raise ValueError(f"Cannot load backbone={str(backbone)!r}: {type(error).__name__}: {error}") from error
    config = network.pretrained_cfg
    if not hasattr(network, "forward_intermediates"):
        raise ValueError(f"backbone={str(backbone)!r} offers no feature map: it lacks forward_intermediates.")
    preprocessing = {key: config[key] for key in ("input_size", "mean", "std", "interpolation")}
    return network, {"name": config["architecture"], "arguments": dict(network._model_args), **preprocessing}


def _build_untrained(architecture: dict[str, Any]) -> nn.Module:
    timm = _import_timm()
    # Not create_model: a name or an argument from a file must not start a download or read a path
    if not timm.is_model(architecture["name"]):
        raise ValueError(f"timm {timm.__version__} has no architecture {architecture['name']!r}. Upgrade timm.")
    return timm.models.model_entrypoint(architecture["name"])(pretrained=False, **architecture["arguments"])


class BackboneEncoder(FrameEncoder):
    """
    Describes each frame by the mean and the first spatial moments of a backbone's last feature map, since the mean alone
    would lose positions. The latent is their projection for the newest frame, and its differences along the stack.

    :param backbone: a model name of timm, a Hugging Face repository such as "timm/resnet18.a1_in1k", or a local directory
        with config.json and the weights
    :param latent_dim: for each frame
    :param image_size: to which frames are resized, without a crop; by default the backbone's own
    :param architecture: set when the weights are first loaded, so that a stored model needs no download
    """

    inferred_options = (*FrameEncoder.inferred_options, "architecture")
    backbone: Any
    pixel_mean: th.Tensor
    pixel_std: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        backbone: PathLike = "timm/resnet18.a1_in1k",
        latent_dim: PositiveInt = 32,
        image_size: PositiveInt | None = None,
        n_channels: ChannelCount = 1,
        architecture: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(observation_space, n_channels)
        if architecture is None:
            self.backbone, architecture = _load_pretrained(backbone)
        else:
            self.backbone = _build_untrained(architecture)
        self.resolved_options = {"backbone": str(backbone), "architecture": architecture}
        self.input_size = tuple(architecture["input_size"][1:]) if image_size is None else (image_size, image_size)
        self.interpolation = "bicubic" if architecture["interpolation"] == "bicubic" else "bilinear"
        for name in ("mean", "std"):
            self.register_buffer(f"pixel_{name}", th.tensor(architecture[name]).view(-1, 1, 1), persistent=False)
        self.projection = nn.Linear(3 * self.backbone.feature_info[-1]["num_chs"], latent_dim)
        self.latent_shape = (self.n_frames * latent_dim,)
        # The features of recent frames by their digests, while the backbone is frozen
        self.cache: OrderedDict[bytes, th.Tensor] = OrderedDict()
        self.cache_size = _DEFAULT_CACHE_SIZE

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"cache": OrderedDict(), "cache_size": _DEFAULT_CACHE_SIZE}

    def _load_from_state_dict(self, *args: Any) -> None:
        self.cache.clear()
        super()._load_from_state_dict(*args)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # With batch statistics or dropout, a policy's features would differ between acting and updating
        self.backbone.eval()
        return self

    def _run_backbone(self, frames: th.Tensor) -> th.Tensor:
        is_shrunk = frames.shape[2] > self.input_size[0] or frames.shape[3] > self.input_size[1]
        images = F.interpolate(frames, self.input_size, mode=self.interpolation, antialias=bool(is_shrunk))
        images = (images.clamp(0, 1) - self.pixel_mean) / self.pixel_std
        (maps,) = self.backbone.forward_intermediates(images, indices=1, norm=True, intermediates_only=True)
        rows, columns = (th.linspace(-1, 1, int(length), device=maps.device) for length in maps.shape[2:])
        return th.cat([(maps * weights).mean(dim=(2, 3)) for weights in (1.0, rows[:, None], columns)], dim=1)

    def compute_features(self, frames: th.Tensor) -> th.Tensor:
        """:param frames: (frames, channels, height, width), of which each distinct one passes through the backbone once"""
        if is_exporting():
            return self._run_backbone(frames)
        is_trainable = any(parameter.requires_grad for parameter in self.backbone.parameters())
        if is_trainable:
            self.cache.clear()
        known = OrderedDict() if is_trainable else self.cache
        digests = hash_rows(frames.numpy(force=True))
        new_rows = {digest: row for row, digest in enumerate(digests) if digest not in known}
        for chunk in itertools.batched(new_rows, _CHUNK_SIZE, strict=False):
            known.update(zip(chunk, self._run_backbone(frames[[new_rows[digest] for digest in chunk]]), strict=True))
        features = th.stack([known[digest].to(frames.device) for digest in digests])
        for digest in digests:
            known.move_to_end(digest)
        while len(known) > max(self.cache_size, len(digests)):
            known.popitem(last=False)
        return features

    @th.no_grad()
    def fit_projection(self, features: th.Tensor) -> None:
        """Project onto the principal components. They are whitened halfway, since the smallest are mostly noise."""
        mean = features.mean(dim=0)
        _, singular_values, components = th.linalg.svd((features - mean).cpu(), full_matrices=False)
        stds = (singular_values / len(features) ** 0.5).clamp(min=1e-6)
        weight = (components / (stds * stds[0]).clamp(min=1e-2 * stds[0] ** 2).sqrt()[:, None])[: self.projection.out_features]
        self.projection.weight.zero_()[: len(weight)] = weight
        self.projection.bias.copy_(-self.projection.weight @ mean)

    def forward(self, stacks: th.Tensor) -> th.Tensor:
        frames = self.split_frames(stacks)
        latents = self.projection(self.compute_features(frames.flatten(0, 1))).unflatten(0, (-1, self.n_frames))
        # At the start of an episode, VecFrameStack pads with black frames
        is_real = frames[:, :-1].flatten(2).sum(dim=2, keepdim=True) > 0
        latents = th.cat([(latents[:, 1:] - latents[:, :-1]) * is_real, latents[:, -1:]], dim=1)
        return _LATENT_BOUND * (latents.flatten(1) / _LATENT_BOUND).tanh()
