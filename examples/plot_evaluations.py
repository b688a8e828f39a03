"""Plot the evaluations of the newest Zoo runs in DIRECTORY/imagination and DIRECTORY/plain. Arguments: DIRECTORY PNG"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

LABELS = {"imagination": "PPO with ImaginationCallback", "plain": "PPO with the Zoo's tuned config"}

log_directory, output_path = map(Path, sys.argv[1:])
figure = Figure(figsize=(6.5, 3.4), layout="constrained")
axes = figure.add_subplot(xlabel="real steps", ylabel="mean return of deterministic episodes")
for name, label in LABELS.items():
    path = max((log_directory / name).glob("*/*/evaluations.npz"), key=lambda path: path.stat().st_mtime)
    with np.load(path) as evaluations:
        steps, returns = evaluations["timesteps"], evaluations["results"].mean(axis=1)
    axes.plot(steps, returns, ".-", label=label)
    print(f"{label}: {returns[0]:,.0f} after {steps[0]:,} real steps, and {returns[-1]:,.0f} after {steps[-1]:,}")
axes.set_title(path.parent.name.rpartition("_")[0])
axes.legend(frameon=False, loc="lower right")
figure.savefig(output_path)
print(f"Wrote {output_path}")
