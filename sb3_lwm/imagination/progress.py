"""Deciding when imagination no longer improves the policy."""

from dataclasses import dataclass, field
from statistics import fmean

# A window of real episodes has at least this many steps and episodes
_WINDOW_STEPS, _WINDOW_EPISODES = 1000, 3
# A return counts as a new best if it adds this fraction to the gain so far
_MIN_IMPROVEMENT = 0.02
# Real steps without a new best, for a model that explains at least _MIN_EXPLAINED_VARIANCE, and for any other
_TIMEOUT_STEPS, _POOR_MODEL_TIMEOUT_STEPS = 15_000, 2_000
_MIN_EXPLAINED_VARIANCE = 0.25


@dataclass
class Progress:
    """The mean return of successive windows of real episodes, and the model's quality on steps that it has not seen."""

    window_returns: list[float] = field(default_factory=list)
    window_start: int = 0
    first_return: float | None = None
    best_return: float = 0.0
    best_step: int = 0
    explained_variance: float | None = None

    def add_episode(self, episode_return: float, step: int) -> None:
        self.window_returns.append(episode_return)
        if len(self.window_returns) < _WINDOW_EPISODES or step - self.window_start < _WINDOW_STEPS:
            return
        mean = fmean(self.window_returns)
        self.window_returns, self.window_start = [], step
        if self.first_return is None:
            self.first_return, self.best_return, self.best_step = mean, mean, step
        elif mean > self.best_return + _MIN_IMPROVEMENT * (self.best_return - self.first_return):
            self.best_return, self.best_step = mean, step

    def add_explained_variance(self, value: float) -> None:
        self.explained_variance = value if self.explained_variance is None else (3 * self.explained_variance + value) / 4

    @property
    def has_poor_model(self) -> bool:
        return self.explained_variance is not None and self.explained_variance < _MIN_EXPLAINED_VARIANCE

    def get_stop_reason(self) -> str | None:
        stalled_steps = self.window_start - self.best_step
        reason = f"the real return has not passed {self.best_return:.4g} for {stalled_steps:,} steps"
        if stalled_steps >= _TIMEOUT_STEPS:
            return reason
        if self.has_poor_model and stalled_steps >= _POOR_MODEL_TIMEOUT_STEPS:
            return f"the model explains only {self.explained_variance:.0%} of the next state, and {reason}"
        return None
