"""Comparison of Zoo configs over several seeds."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from rliable import library, metrics

from sb3_lwm.common.serialization import prepare_output_path, write_atomically
from sb3_lwm.common.validation import make_unknown_name_error
from sb3_lwm.zoo import runs

_POINTS_PER_CURVE = 100
_WINDOWS_PER_RUN = 20
_N_BOOTSTRAP_SAMPLES = 2000


def compare_configs(
    configs: Sequence[Path],
    algo: str,
    env_id: str,
    seeds: Sequence[int],
    output_directory: Path,
    metric: str = "r",
    arguments: Sequence[str] = (),
    n_jobs: int = 1,
) -> pd.DataFrame:
    """
    Run each config with each seed through the Zoo, reusing unchanged runs, and write curves.png, curves.csv and table.csv.

    :param metric: a column of the Monitor logs; "r" is the return of the training episodes
    :param arguments: additional arguments of ``rl_zoo3.train``
    :param n_jobs: concurrent single-threaded runs, on joblib's active backend
    :return: the contents of table.csv
    """
    names = [config.stem for config in configs]
    if len(set(names)) < len(names) or len(set(seeds)) < len(seeds):
        raise ValueError(f"Config file names and seeds must be unique, but got configs={names} and seeds={seeds}.")
    # The Zoo draws a random seed for a negative one
    if not all(0 <= seed < 2**32 for seed in seeds):
        raise ValueError(f"seeds must be between 0 and 2**32 - 1, but got {seeds}.")
    for config in configs:
        runs.check_config_file(config)
    # Absolute paths, since Dask's workers have other working directories
    directory = output_directory.absolute()
    prepare_output_path(directory / "table.csv")
    train = joblib.delayed(partial(runs.train, working_directory=Path.cwd()))
    jobs = [(config.absolute(), seed) for seed in seeds for config in configs]
    finished_runs = joblib.Parallel(n_jobs, prefer="threads")(
        train(directory / config.stem / str(seed), algo, env_id, config, seed, arguments) for config, seed in jobs
    )
    # Prevents spreadsheets from parsing a label as a formula
    labels = {config.stem: config.stem if config.stem[0].isalnum() else f"config {config.stem}" for config in configs}
    runs_by_key = {(labels[config.stem], seed): run for (config, seed), run in zip(jobs, finished_runs, strict=True)}
    curves = compute_learning_curves(runs_by_key, metric)
    table = _summarize_curves(curves, runs_by_key)
    with write_atomically(directory / "curves.csv") as curves_path, write_atomically(directory / "table.csv") as table_path:
        curves.to_csv(curves_path, index=False)
        table.to_csv(table_path)
    with write_atomically(directory / "curves.png") as path:
        plot_learning_curves(curves, env_id, "return" if metric == "r" else metric).savefig(path)
    return table


def compute_learning_curves(runs_by_key: dict[tuple[str, int], runs.Run], metric: str) -> pd.DataFrame:
    """:return: the mean of ``metric`` in a trailing window of 5% of each run, at steps that a config's seeds share"""
    frames = []
    for (config, seed), run in runs_by_key.items():
        episodes = run.read_episodes()
        metric_names = list(episodes.select_dtypes(["number", "bool"]))
        if metric not in metric_names:
            raise make_unknown_name_error("metric", metric, metric_names)
        first_step = run.pretraining_steps
        n_timesteps = run.total_timesteps + run.uncounted_steps - first_step
        steps = np.linspace(first_step, first_step + n_timesteps, _POINTS_PER_CURVE + 1).round().astype(int)[1:]
        windows = (episodes[metric].loc[step - n_timesteps // _WINDOWS_PER_RUN : step] for step in steps)
        values = pd.Series([window.mean() for window in windows]).ffill()
        if values.isna().all():
            raise ValueError(f"No episode of the run {run.directory} ended within n_timesteps={n_timesteps}. Increase it.")
        frames.append(pd.DataFrame({"config": config, "seed": seed, "steps": steps, "value": values}))
    return pd.concat(frames).dropna()


def _estimate_iqm(scores: np.ndarray) -> dict[str, float]:
    # rliable draws from NumPy's global generator
    rng_state = np.random.get_state()
    np.random.seed(0)
    interval = library.get_interval_estimates({"": scores}, metrics.aggregate_iqm, reps=_N_BOOTSTRAP_SAMPLES)[1][""]
    np.random.set_state(rng_state)
    return {"iqm": metrics.aggregate_iqm(scores), "iqm 95% low": interval[0, 0], "iqm 95% high": interval[1, 0]}


def _summarize_curves(curves: pd.DataFrame, runs_by_key: dict[tuple[str, int], runs.Run]) -> pd.DataFrame:
    rows = {}
    for config, curve in curves.groupby("config", sort=False):
        final_values = curve.groupby("seed")["value"].last()
        rows[config] = {
            "seeds": len(final_values),
            "pretraining steps": runs_by_key[config, final_values.index[0]].pretraining_steps,
            "all steps": curve["steps"].max(),
            "mean": final_values.mean(),
            "sd": final_values.std(),
            **_estimate_iqm(final_values.to_numpy()[:, None]),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("config").round(4)


def plot_learning_curves(curves: pd.DataFrame, title: str, y_label: str) -> Figure:
    """Plot each config's mean over its seeds, with a band of one standard deviation."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="env steps, pretraining included", ylabel=y_label)
    for config, curve in curves.groupby("config", sort=False):
        mean, std = (curve.groupby("steps")["value"].agg(statistic) for statistic in ("mean", "std"))
        axes.plot(mean, label=str(config).replace("$", r"\$"))
        axes.fill_between(mean.index, mean - std, mean + std, alpha=0.2)
    axes.set_xlim(left=0)
    axes.legend()
    return figure
