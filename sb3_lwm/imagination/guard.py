"""Keeping the algorithm's updates from undoing the policy that imagination hands over."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

import torch as th

_WINDOW_STEPS, _WINDOW_EPISODES = 1000, 4
# A window is rejected if it loses this fraction of what has been gained since the first episodes
_MAX_LOSS = 0.15
_INITIAL_STEP_SIZE, _INITIAL_MIN_STEP_SIZE = 0.02, 0.002
_GROWTH, _SHRINKAGE = 2.0, 0.25
# The reference follows better windows faster than worse ones, so that small losses do not accumulate
_RISING_RATE, _FALLING_RATE = 0.3, 0.1


@dataclass
class UpdateGuard:
    """
    A trust region on the actor, whose size follows the real return.

    An algorithm's critic needs far more real steps than imagination to become accurate, and until then leads the actor to a
    worse policy. So each change of the actor is multiplied by a step size. After a window of episodes that is at least as good
    as the reference, the actor is accepted and the step size grows. After a clearly worse one, the accepted actor is restored
    and the step size shrinks. The critics train as usual.

    :param first_return: of the first episodes, before imagination
    :param duration: in real steps, over which the minimum step size grows to 1
    """

    first_return: float
    duration: int
    n_steps: int = 0
    step_size: float = 0.0
    # None during the first window, which measures it on the unchanged actor
    reference_return: float | None = None
    window_returns: list[float] = field(default_factory=list)
    window_start: int = 0
    # Flat parameters of the actor
    accepted: th.Tensor | None = None

    @property
    def is_active(self) -> bool:
        return self.n_steps < self.duration

    @property
    def current_step_size(self) -> float:
        if self.reference_return is None and self.is_active:
            return 0.0
        return max(self.step_size, _INITIAL_MIN_STEP_SIZE ** max(1 - self.n_steps / self.duration, 0))

    def add_steps(self, n_steps: int, returns: list[float]) -> None:
        """:param returns: of the episodes that these steps ended"""
        self.n_steps += n_steps
        self.window_returns += returns

    def limit_update(self, previous: th.Tensor, updated: th.Tensor) -> th.Tensor:
        """:return: the parameters to continue with, given those before and after the algorithm's update"""
        if len(self.window_returns) >= _WINDOW_EPISODES and self.n_steps >= self.window_start + _WINDOW_STEPS:
            returns, self.window_returns, self.window_start = self.window_returns, [], self.n_steps
            if not self._evaluate_window(returns, previous):
                assert self.accepted is not None
                return self.accepted.to(previous)
        return previous.lerp(updated, self.current_step_size)

    def _evaluate_window(self, returns: Sequence[float], parameters: th.Tensor) -> bool:
        """:return: whether the actor may continue from ``parameters``, which earned these returns"""
        mean, reference = fmean(returns), self.reference_return
        if reference is None:
            self.reference_return, self.step_size, self.accepted = mean, _INITIAL_STEP_SIZE, parameters
            if mean - self.first_return <= stdev(returns) / math.sqrt(len(returns)):
                # Imagination gained nothing to protect
                self.duration = self.n_steps
            return True
        self.reference_return = reference + (mean - reference) * (_RISING_RATE if mean > reference else _FALLING_RATE)
        if mean >= reference:
            self.step_size, self.accepted = min(self.step_size * _GROWTH, 1.0), parameters
        elif mean < reference - _MAX_LOSS * abs(reference - self.first_return):
            self.step_size = max(self.step_size * _SHRINKAGE, _INITIAL_MIN_STEP_SIZE)
            return False
        return True
