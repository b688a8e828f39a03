from collections import deque

from stable_baselines3.common.callbacks import BaseCallback

from sb3_lwm.common.validation import PositiveInt, UnitInterval, validate_arguments
from sb3_lwm.sb3.attributes import MAZE_LEVEL


class MazeCurriculum(BaseCallback):
    """
    Start maze episodes near the goal, and move the start away as the agent succeeds.

    All training envs share one level, which is logged as ``curriculum/level`` and saved with the agent.
    Evaluation envs and pretraining data keep uniform starts.

    :param threshold: success rate that raises the level
    :param window: number of recent episodes, all started at the current level, over which that rate is measured
    :param max_level: the last level
    """

    @validate_arguments
    def __init__(
        self, threshold: UnitInterval = 0.9, window: PositiveInt = 100, max_level: PositiveInt = 32, verbose: int = 0
    ) -> None:
        super().__init__(verbose)
        self.threshold = threshold
        self.max_level = max_level
        self.level = 1
        self._successes: deque[bool] = deque(maxlen=window)

    def _on_training_start(self) -> None:
        if not self.training_env.has_attr("set_level"):
            raise TypeError("MazeCurriculum needs an env with a set_level method, such as LwmMaze-16x16-v0.")
        self._set_level(min(MAZE_LEVEL.get(self.model) or 1, self.max_level))

    def _set_level(self, level: int) -> None:
        self.level = level
        MAZE_LEVEL.set(self.model, level)
        self._successes.clear()
        self.training_env.env_method("set_level", level)

    def _on_step(self) -> bool:
        for index in self.locals["dones"].nonzero()[0]:
            info = self.locals["infos"][index]
            if info["level"] == self.level:
                self._successes.append(info["is_success"])
        is_window_full = len(self._successes) == self._successes.maxlen
        if is_window_full and self.level < self.max_level and sum(self._successes) >= self.threshold * len(self._successes):
            self._set_level(self.level + 1)
        self.logger.record("curriculum/level", self.level)
        return True
