"""Plots of a world model's latents, keypoints and reconstructions."""

import warnings

import numpy as np
import torch as th
from matplotlib.figure import Figure

from sb3_lwm.analysis.metrics import compute_principal_components
from sb3_lwm.common.spaces import Tree, get_leaves_by_key, to_tensors
from sb3_lwm.models import WorldModel
from sb3_lwm.models.frames import get_frame_encoders
from sb3_lwm.models.keypoints import KeypointEncoder
from sb3_lwm.models.scaling import ImageCentering
from sb3_lwm.training.construction import resume_training


def plot_latent_pca(latents: th.Tensor, colors: np.ndarray, color_label: str) -> Figure:
    """Plot the first principal component against the second and the third."""
    figure = Figure(figsize=(9, 4), layout="constrained")
    components = np.pad(compute_principal_components(latents)[0], ((0, 0), (0, 3)))
    for index, axes in enumerate(figure.subplots(1, 2), start=1):
        axes.set(xlabel="component 1", ylabel=f"component {index + 1}")
        points = axes.scatter(components[:, 0], components[:, index], c=colors, s=12)
    figure.colorbar(points, label=color_label)
    return figure


def keypoints(model: WorldModel, observations: Tree) -> Figure:
    """Plot each observation's last frame, with a marker on each keypoint and its trajectory through the frame stack."""
    encoders = get_frame_encoders(model.encoder.network, KeypointEncoder)
    if not encoders:
        raise ValueError(f"model must be fitted with objective='keypoints', but has a {model.encoder_class.__name__}.")
    inputs = get_leaves_by_key(model.encoder.scale(to_tensors(observations, model.device)))
    n_columns = len(next(iter(inputs.values())))
    figure = Figure(figsize=(2.2 * n_columns, 2.2 * len(encoders)), layout="constrained")
    for (key, encoder), row in zip(encoders.items(), figure.subplots(len(encoders), n_columns, squeeze=False), strict=True):
        frames = encoder.split_frames(inputs[key])[:, -1].movedim(1, -1).cpu().numpy()
        all_presence, all_coordinates = (tensor.cpu().numpy() for tensor in encoder.keypoints(inputs[key]))
        for axes, frame, presence, coordinates in zip(row, frames, all_presence, all_coordinates, strict=True):
            axes.imshow(frame, cmap="gray", vmin=0, vmax=1)
            axes.set_axis_off()
            for index in np.flatnonzero(presence[-1]):
                trajectory = coordinates[presence[:, index, 0] > 0, index]
                axes.plot(trajectory[:, 1], trajectory[:, 0], f"C{index}-o", markevery=[-1], markersize=11, fillstyle="none")
    return figure


@th.no_grad()
def plot_reconstructions(model: WorldModel, observations: Tree) -> Figure | None:
    """Plot observations above their reconstructions; None if the model's objective has no decoder, or is not imported."""
    try:
        objective = resume_training(model)[1]
    except ValueError as error:
        warnings.warn(f"Skipping the reconstructions. {error}", stacklevel=2)
        return None
    decoded = objective.decode_latents(model, model.encode(observations))
    if decoded is None:
        return None
    inputs = get_leaves_by_key(model.encoder.scale(to_tensors(observations, model.device)))
    outputs = get_leaves_by_key(decoded)
    n_columns = len(next(iter(inputs.values())))
    figure = Figure(figsize=(2.2 * n_columns, 4.4 * len(inputs)), layout="constrained")
    rows = [
        (batch[key] * scaling.std + scaling.mean if isinstance(scaling, ImageCentering) else batch[key]).cpu()
        for key, scaling in zip(inputs, model.encoder.scalings, strict=True)
        for batch in (inputs, outputs)
    ]
    labels = (f"{key} {kind}".strip() for key in inputs for kind in ("real", "reconstructed"))
    for batch, row in zip(rows, figure.subplots(len(rows), n_columns, squeeze=False, sharey="row"), strict=True):
        row[0].set_ylabel(next(labels), parse_math=False)
        for values, axes in zip(batch, row, strict=True):
            if values.ndim == 1:
                axes.bar(range(len(values)), values.numpy())
                axes.set_xlabel("feature")
                axes.locator_params("x", integer=True)
            else:
                image = values.movedim(0, -1) if len(values) == 3 else values[-1]
                axes.imshow(image.clamp(0, 1).numpy(), "gray", vmin=0, vmax=1)
    return figure
