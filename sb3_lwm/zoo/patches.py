"""The three patches of the RL Zoo, for ``--optimize`` and ``--trial-id``. They change nothing for a config without sb3_lwm."""

import functools
from types import ModuleType
from typing import Any


def install_zoo_patches(exp_manager: ModuleType) -> None:
    """:param exp_manager: the module ``rl_zoo3.exp_manager``"""
    # Imports the Zoo. It may be partially initialized here, so its functions are looked up at each call.
    from sb3_lwm.zoo import tuning

    manager_class, samplers = exp_manager.ExperimentManager, exp_manager.HYPERPARAMS_SAMPLER
    objective, read_hyperparameters = manager_class.objective, manager_class.read_hyperparameters

    @functools.wraps(objective)
    def run_trial(manager: Any, trial: Any) -> float:
        return tuning.run_trial(objective, manager, trial)

    @functools.wraps(read_hyperparameters)
    def read_with_trial(manager: Any) -> Any:
        tuning.apply_stored_trial(manager)
        return read_hyperparameters(manager)

    def sample_hyperparameters(sampler: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return tuning.complete_hyperparameters(sampler(*args, **kwargs))

    manager_class.objective = run_trial
    manager_class.read_hyperparameters = read_with_trial
    samplers.update({algo: functools.partial(sample_hyperparameters, sampler) for algo, sampler in samplers.items()})
