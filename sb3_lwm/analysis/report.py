"""An HTML report on a world model."""

import base64
import html
import io

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sb3_lwm.analysis import metrics, pictures
from sb3_lwm.analysis.verdict import HORIZON, N_SEQUENCES, Verdict, evaluate_trust
from sb3_lwm.common.serialization import PathLike, write_atomically
from sb3_lwm.data import Transitions
from sb3_lwm.imagination.plots import plot_returns, plot_rollout
from sb3_lwm.models import WorldModel
from sb3_lwm.models.keypoints import KeypointEncoder
from sb3_lwm.training.evaluation import encode_observations, sample_steps

_N_PLOTTED_OBSERVATIONS = 6
_STYLE = "body{font-family:sans-serif;max-width:70em;margin:2em auto;padding:0 1em}img{max-width:100%}th{text-align:left}"


def write_report(
    model: WorldModel, data: Transitions, path: PathLike, title: str, states: np.ndarray | None = None, is_maze: bool = False
) -> tuple[Verdict, dict[str, float]]:
    """
    Write a self-contained HTML page.

    :param data: held-out transitions
    :param states: the true state before each step, for linear probes
    :param is_maze: plot the latents of all cells of the data's first map, instead of a sample of its steps
    :return: the verdict and the metrics in the report
    """
    results = metrics.evaluate_model(model, data, states)
    steps, verdict = sample_steps(np.arange(len(data))), evaluate_trust(model, data)
    if is_maze:
        # Deferred, because importing Numba and SciPy takes longer than a small report
        from sb3_lwm.analysis.maze_layout import compute_maze_layout

        layout = compute_maze_layout(model, data.observations(data.sources[:1])[0])
        results["rank correlation with grid distance"] = layout.rank_correlation
        pca = pictures.plot_latent_pca(layout.latents, layout.goal_distances, "moves to the goal")
    else:
        latents = encode_observations(model, data, data.sources[steps])
        pca = pictures.plot_latent_pca(latents, data.timesteps[steps], "step of the episode")
    observations = data.observations(data.sources[np.linspace(0, len(data) - 1, _N_PLOTTED_OBSERVATIONS + 1, dtype=int)[1:]])
    sections: dict[str, Figure | None] = {
        "A rollout of the model against the env, under the same actions": plot_rollout(model, data, steps),
        "Imagined against real return": plot_returns(model, data, sample_steps(steps, N_SEQUENCES), HORIZON),
        "Principal components of the latents": pca,
    }
    if issubclass(model.encoder_class, KeypointEncoder):
        sections["Keypoints"] = pictures.keypoints(model, observations)
    else:
        sections["Observations, above their reconstructions"] = pictures.plot_reconstructions(model, observations)
    table = pd.Series(results).to_frame().to_html(header=False, float_format="{:.4g}".format, border=0)
    page = f'<!doctype html><meta charset="utf-8"><title>{html.escape(title)}</title><h1>{html.escape(title)}</h1>'
    page += f"<style>{_STYLE}</style><p><strong>{html.escape(str(verdict))}</strong></p>"
    page += "".join(_render_section(heading, figure) for heading, figure in sections.items() if figure is not None)
    page += f"<h2>Metrics</h2>{table}"
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
    return verdict, results


def _render_section(heading: str, figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return f'<h2>{heading}</h2><img alt="{heading}" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
