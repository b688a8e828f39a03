import math
from collections import deque
from contextlib import ExitStack

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecTransposeImage, unwrap_vec_normalize

from sb3_lwm.common.memory import check_available_memory
from sb3_lwm.common.progress import create_progress_bar
from sb3_lwm.common.spaces import Tree, check_supported, mark_images_channels_first, match_channel_order
from sb3_lwm.common.validation import NonNegativeInt, PositiveInt, UnitInterval, validate_arguments
from sb3_lwm.data import Step, TransitionStore
from sb3_lwm.sb3 import normalization
from sb3_lwm.sb3.action_sources import PolicyActions, RandomActions, are_actions_allowed
from sb3_lwm.sb3.base_vec_env import peek_observations
from sb3_lwm.sb3.monitors import pause_monitors, reset_envs
from sb3_lwm.sb3.steps import check_initial_observations, validate_step
from sb3_lwm.sb3.wrappers import iterate_wrappers

# Memory use is extrapolated repeatedly, because an env may have few distinct frames at first
_MEMORY_CHECK_STEPS = {2**power for power in range(5, 40)}
# The actions of all envs, and their action masks
type _ActionChoice = tuple[np.ndarray, np.ndarray | None]


class _Collector:
    """Steps a VecEnv with a given or a random policy."""

    # A new VecNormalize is calibrated on this fraction of the steps, up to the maximum
    calibration_fraction = 0.1
    max_calibration_steps = 5000

    def __init__(
        self, venv: VecEnv, policy: PolicyPredictor | None, repeat_probability: float, rng: np.random.Generator
    ) -> None:
        self.venv = venv
        self.repeat_probability = repeat_probability
        self.rng = rng
        self._action_source = RandomActions(venv, rng) if policy is None else PolicyActions(venv, policy)
        self._has_masks = not isinstance(venv.action_space, spaces.Box) and venv.has_attr("action_masks")
        self._replay_queue: deque[_ActionChoice] = deque()

    def start(self, observations: Tree) -> None:
        """:param observations: from the env's reset"""
        check_initial_observations(self.venv, observations, "collecting")
        self.observations = observations
        self._episode_starts = np.ones(self.venv.num_envs, dtype=bool)
        self.n_steps = self._steps_per_env = 0

    def calibrate_normalizer(self, steps_per_env: int, stack: ExitStack) -> None:
        """Freeze the env's VecNormalize at the statistics of ``steps_per_env`` steps, and rewind to before those steps."""
        normalizer = normalization.get_observation_normalizer(self.venv)
        assert normalizer is not None
        stack.callback(setattr, normalizer, "venv", normalizer.venv)
        recorder = normalizer.venv = normalization.CalibrationWrapper(normalizer.venv)
        self.start(reset_envs(self.venv))
        choices = []
        for _ in range(steps_per_env):
            actions, masks = self.select_actions()
            self.step(actions)
            choices.append((actions, masks))
        recorder.freeze_normalizer(normalizer)
        self._replay_queue.extend(choices)
        self.start(self.venv.reset())

    def select_actions(self) -> _ActionChoice:
        if self._replay_queue:
            return self._replay_queue.popleft()
        masks = None
        if self._has_masks:
            masks = np.array(self.venv.env_method("action_masks"), dtype=bool).reshape(self.venv.num_envs, -1)
        actions = self._action_source(self.observations, self._episode_starts, masks)
        if self.repeat_probability and self._steps_per_env:
            repeats = (self.rng.random(len(actions)) < self.repeat_probability) & ~self._episode_starts
            if masks is not None:
                repeats &= are_actions_allowed(self._last_actions, masks, self.venv.action_space)
            actions[repeats] = self._last_actions[repeats]
        return actions, masks

    def step(self, actions: np.ndarray) -> Step:
        self._steps_per_env += 1
        # A copy, because an env may edit its action in place
        step = Step(actions, *self.venv.step(actions.copy()))
        step = validate_step(self.venv, step, f"at its step {self._steps_per_env} of collecting")
        self.observations, self._episode_starts, self._last_actions = step.observations, step.dones, actions
        self.n_steps += self.venv.num_envs
        return step

    def peek(self, actions: np.ndarray) -> np.ndarray:
        self.n_steps += self.venv.num_envs
        return peek_observations(self.venv, actions)

    def peek_alternative(self, actions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """:return: the next observations under a random other action, or under the same one if the masks allow no other"""
        space = self.venv.action_space
        assert isinstance(space, spaces.Discrete)
        indices = actions - space.start
        if masks is None:
            return self.peek((indices + self.rng.integers(1, space.n, len(indices))) % space.n + space.start)
        scores = self.rng.random(masks.shape) + 2 * masks
        scores[np.arange(len(indices)), indices] = 1.5
        return self.peek(scores.argmax(axis=1) + space.start)

    def can_peek(self) -> bool:
        """Take one step, to test that the env has ``peek`` and that its wrappers leave observations unchanged."""
        space = self.venv.action_space
        if not (isinstance(space, spaces.Discrete) and space.n > 1 and self.venv.has_attr("peek")):
            return False
        if normalization.get_observation_normalizer(self.venv):
            return False
        actions, _ = self.select_actions()
        expected = self.peek(actions)
        step = self.step(actions)
        if not isinstance(step.observations, np.ndarray):
            return False
        actual = step.observations.copy()
        if step.dones.any():
            actual[step.dones] = step.get_terminal_observations()
        return np.array_equal(match_channel_order(expected, self.venv.observation_space), actual)


def _get_observation_space(venv: VecEnv) -> spaces.Space:
    is_transposed = any(isinstance(wrapper, VecTransposeImage) and not wrapper.skip for wrapper in iterate_wrappers(venv))
    return mark_images_channels_first(venv.observation_space) if is_transposed else venv.observation_space


@validate_arguments
def collect_transitions(
    env: VecEnv | gym.Env,
    n_steps: PositiveInt = 50_000,
    *,
    policy: PolicyPredictor | None = None,
    repeat_probability: UnitInterval = 0.0,
    alternatives: bool = False,
    seed: NonNegativeInt | None = None,
    progress_bar: bool | None = None,
) -> TransitionStore:
    """
    Step an env and store its transitions, as they are after all its wrappers.

    Its Monitors do not record these episodes. A VecNormalize that is still updating its observation statistics is
    frozen permanently, a new one at those of the first tenth of the steps. Unless ``policy`` was trained under them, its
    ``clip_obs`` no longer applies. Reset the env before using it again.

    :param env: a VecEnv, or a single Gymnasium env
    :param n_steps: transitions to store, rounded up to a multiple of the number of envs
    :param policy: anything with SB3's ``predict``; by default random actions. These, and a policy that takes
        ``action_masks``, respect the env's masks. An agent's observations pass through its VecNormalize; without
        one, ``env`` must normalize as it did for the policy's world model, whose statistics a new VecNormalize gets.
    :param repeat_probability: probability of repeating the last action if it is still allowed, which widens exploration
    :param alternatives: also store the next observation under another action, if the env has a ``peek`` method and no
        wrapper changes its observations. Each one counts as an env step in ``n_env_steps``.
    :param seed: for the env and the random policy
    :param progress_bar: by default a bar on a terminal, and elsewhere a line every five seconds
    """
    if not isinstance(env, (VecEnv, gym.Env)):
        raise ValueError(
            f"collect_transitions needs a VecEnv or a Gymnasium env, but got {env!r}. Create one with make_vec_env."
        )
    check_supported(env.observation_space, env.action_space)
    venv = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
    steps_per_env = math.ceil(n_steps / venv.num_envs)
    if seed is not None:
        venv.seed(seed)
    collector = _Collector(venv, policy, repeat_probability, np.random.default_rng(seed))
    with pause_monitors(venv), ExitStack() as stack:
        progress = stack.enter_context(create_progress_bar("Collecting", steps_per_env * venv.num_envs, progress_bar))
        if (normalizer := unwrap_vec_normalize(venv)) is not None:
            stack.callback(setattr, normalizer, "ret_rms", normalizer.ret_rms.copy())
        calibration_steps = min(collector.calibration_fraction * n_steps, collector.max_calibration_steps)
        # Statistics of one reset are too noisy; without a policy that relies on them, so are those of a few steps
        min_samples = venv.num_envs + 1 + (calibration_steps if policy is None else 0)
        is_updating = normalization.is_updating_statistics(venv)
        if is_updating and normalization.count_samples(venv) < min_samples:
            collector.calibrate_normalizer(math.ceil(calibration_steps / venv.num_envs), stack)
        else:
            if is_updating:
                statistics = normalization.get_statistics(venv)
                normalization.freeze_statistics(venv, normalization.remove_clip(statistics) if policy is None else statistics)
            collector.start(reset_envs(venv))
        uses_peek = alternatives and collector.can_peek()
        store = TransitionStore(_get_observation_space(venv), venv.action_space)
        store.start(collector.observations)
        for step_count in range(1, steps_per_env + 1):
            actions, masks = collector.select_actions()
            alternative = collector.peek_alternative(actions, masks) if uses_peek else None
            store.append(collector.step(actions), alternative, masks)
            progress.update(venv.num_envs)
            if step_count in _MEMORY_CHECK_STEPS:
                n_bytes = store.estimate_peak_bytes()
                check_available_memory(n_bytes / step_count * steps_per_env, f"{n_steps:,} steps", "Lower n_steps.", n_bytes)
    store.sort_by_env()
    store.n_env_steps, store.normalization = collector.n_steps, normalization.get_statistics(venv)
    return store
