"""Detects changes to a policy since its construction, which SB3 does not record, by comparison with a new policy."""

import copy
import threading
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN

from sb3_lwm.common.arrays import hash_arrays
from sb3_lwm.common.rng import PrivateRng
from sb3_lwm.sb3.attributes import PRETRAINING
from sb3_lwm.sb3.extractor import PlainExtractor
from sb3_lwm.sb3.patches import initial_rng_states
from sb3_lwm.sb3.rebuild import run_setup_model

_SB3_EXTRACTORS = (FlattenExtractor, NatureCNN, CombinedExtractor)


def _build_reference(agent: BaseAlgorithm, seed_offset: int = 0) -> BaseAlgorithm:
    """:return: a shallow copy of the agent, which shares its replay buffer, with a new policy"""
    reference = copy.copy(agent)
    # Otherwise SB3 would reseed the env and the global generators
    reference.seed = None
    rng = PrivateRng(int(agent.seed or 0) + seed_offset)
    if not seed_offset and (state := initial_rng_states.get(agent)) is not None:
        rng.get_generator(th.device("cpu")).set_state(state)
    with rng:
        run_setup_model(reference)
    return reference


def _describe_structure(agent: BaseAlgorithm) -> dict[str, Any]:
    """:return: the policy's modules, parameters and optimizers by name, without their weights"""
    structure: dict[str, Any] = {
        name: (type(module).__qualname__, module.extra_repr(), len(module._forward_hooks), len(module._forward_pre_hooks))
        for name, module in agent.policy.named_modules(prefix="policy")
    }
    parameters = dict(agent.policy.named_parameters(prefix="policy"))
    structure |= {name: (parameter.shape, parameter.dtype, parameter.requires_grad) for name, parameter in parameters.items()}
    names = {parameter: name for name, parameter in parameters.items()}
    for name in agent._get_torch_save_params()[0]:
        optimizer = recursive_getattr(agent, name)
        if isinstance(optimizer, th.optim.Optimizer):
            # SB3's schedule overwrites lr before each update
            groups = [
                group | {"params": list(map(names.get, group["params"])), "lr": None} for group in optimizer.param_groups
            ]
            structure[name] = type(optimizer), groups, len(optimizer.state)
    return structure


def compute_policy_digest(agent: BaseAlgorithm) -> str:
    return hash_arrays(agent.policy.state_dict().values())


def _get_tensors(agent: BaseAlgorithm) -> dict[str, th.Tensor]:
    return agent.policy.state_dict(prefix="policy.", keep_vars=True)


def _find_differences(first: dict[str, th.Tensor], second: dict[str, th.Tensor]) -> set[str]:
    # The tolerance is for orthogonal initialization, which depends on the thread count
    return {name for name, tensor in first.items() if not th.allclose(tensor.cpu(), second[name].cpu(), atol=1e-5)}


def _find_modified_weights(agent: BaseAlgorithm, reference: BaseAlgorithm) -> list[str]:
    actual, initial = _get_tensors(agent), _get_tensors(reference)
    differing = _find_differences(actual, initial)
    if not differing:
        return []
    # The tensors whose initial values are unknown
    random = _find_differences(initial, _get_tensors(_build_reference(agent, seed_offset=1)))
    is_recorded = initial_rng_states.get(agent) is not None
    # An agent that was built before this package was imported has no record, but its seed may reproduce a random tensor
    if is_recorded or (random - differing and threading.current_thread() is threading.main_thread()):
        random = _find_differences(initial, _get_tensors(_build_reference(agent)))
    # By initial value, since a target network is initialized as a copy
    copies: dict[str, th.Tensor] = {}

    def was_written(name: str) -> bool:
        """Detect an in-place operation, a gradient, a view of a flat vector, or a difference from the target network."""
        tensor, expected = actual[name], initial[name]
        return bool(
            tensor._version > expected._version
            or tensor.grad is not None
            or tensor.storage_offset() > expected.storage_offset()
            or not th.equal(tensor, copies.setdefault(hash_arrays([expected]), tensor))
        )

    return [name for name in actual if (was_written(name) if name in random else name in differing)]


def find_policy_modifications(agent: BaseAlgorithm) -> list[str]:
    """:return: the names of the modules, optimizers or weights that changed since the agent's construction"""
    reference = _build_reference(agent)
    actual, expected = _describe_structure(agent), _describe_structure(reference)
    modified = [name for name in actual | expected if actual.get(name) != expected.get(name)]
    if modified or (PRETRAINING.get(agent) or {}).get("initial_digest") == compute_policy_digest(agent):
        return modified
    return _find_modified_weights(agent, reference)


def check_policy_is_replaceable(agent: BaseAlgorithm) -> None:
    """Raise a ValueError if rebuilding the policy would discard training, a custom extractor or another change."""
    if agent._n_updates:
        raise ValueError(
            f"PretrainCallback would reinitialize a policy that has had {agent._n_updates} updates without a world model. "
            "Remove the callback to continue training it, or create a new agent."
        )
    # From the policy, since a custom policy class may set them
    extractor_class, extractor_kwargs = agent.policy.features_extractor_class, dict(agent.policy.features_extractor_kwargs)
    # SB3 adds it for normalize_images=False
    extractor_kwargs.pop("normalized_image", None)
    is_default = extractor_class in _SB3_EXTRACTORS and "features_extractor_class" not in agent.policy_kwargs
    # SB3 cannot build a MultiInputPolicy on small images without PlainExtractor as a placeholder
    if extractor_kwargs or not (is_default or extractor_class is PlainExtractor):
        raise ValueError(
            f"PretrainCallback would replace features_extractor_class={extractor_class.__name__} and "
            f"features_extractor_kwargs={extractor_kwargs}. Remove them, or use PlainExtractor with no options; "
            "model_kwargs configures the encoder."
        )
    if modified := find_policy_modifications(agent):
        raise ValueError(
            f"PretrainCallback rebuilds the policy, which would discard what was loaded, trained or replaced in "
            f"{', '.join(modified[:3])}{', ...' * (len(modified) > 3)}. Remove the callback, or call "
            "learn(0, callback) first and modify the rebuilt policy. Set an optimizer in policy_kwargs."
        )
