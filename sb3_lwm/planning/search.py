"""Planning for discrete actions: a breadth-first search that merges equal latents, then value iteration on its graph."""

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from xxhash import xxh3_128

from sb3_lwm.common.actions import build_actions, encode_actions
from sb3_lwm.common.memory import check_available_memory
from sb3_lwm.common.spaces import get_choice_sizes, hash_rows
from sb3_lwm.common.threads import limit_threads
from sb3_lwm.common.validation import PositiveFloat, PositiveInt, UnitInterval
from sb3_lwm.models import WorldModel
from sb3_lwm.planning.graph import ClosedGraph, Edges, SearchGraph

ValueFunction = Callable[[th.Tensor], th.Tensor]
_MAX_ACTIONS = 256
# Sizes that keep a pass through T within the processor's cache, and bound the memory of a search and of its cache
_BYTES_PER_PASS, _ROOTS_PER_SEARCH, _MAX_CACHED_STATES = 2**22, 32, 2**18
# For a state's key, index and edge in the graph
_BYTES_PER_STATE = 200


def check_search_options(model: WorldModel, names: Collection[str]) -> None:
    """Refuse the given options of ``GraphSearch`` that have no effect on this model."""
    if "resolution" in names and model.dynamics.has_discrete_latents:
        raise ValueError(
            f"The option 'resolution' has no effect on {type(model.dynamics).__name__}, whose latents are bits. Remove it."
        )


class _Frontier(NamedTuple):
    """The states that were first reached at one depth, apart from their latents."""

    states: np.ndarray
    root_indices: np.ndarray
    # The discounted reward on the path to each state, and the discount that remains
    path_returns: np.ndarray
    path_discounts: np.ndarray


@dataclass(eq=False)
class GraphSearch:
    """
    Where no depth has more than ``max_width`` new states, the action values are those of dynamic programming over
    ``max_depth`` steps. A pruned state gets the lowest value that the search's rewards allow. The result for a latent
    depends neither on the rest of its batch nor on earlier calls.

    :param model: only its T, R and D are used
    :param value_function: of the latents at ``max_depth``; by default 0
    :param gamma: discount factor
    :param max_depth: planning horizon
    :param max_width: states expanded at each depth; those with the highest estimated return are kept
    :param resolution: continuous latents that round to the same multiples of this are one state
    """

    model: WorldModel
    value_function: ValueFunction | None
    gamma: UnitInterval = 0.97
    max_depth: PositiveInt = 64
    max_width: PositiveInt = 128
    resolution: PositiveFloat = 0.01

    def __post_init__(self) -> None:
        space = self.model.action_space
        if isinstance(space, spaces.Box) or math.prod(sizes := get_choice_sizes(space)) > _MAX_ACTIONS:
            raise ValueError(f"GraphSearch takes up to {_MAX_ACTIONS} discrete actions, but the model has {space}.")
        choices = np.array(list(itertools.product(*map(range, sizes))))
        self.actions = build_actions(choices, space)
        self.n_actions = len(self.actions)
        # For each action, the columns of a MaskablePPO mask that must all be set
        self._mask_columns = choices + np.cumsum([0, *sizes[:-1]])
        self._encoded_actions = encode_actions(th.as_tensor(self.actions), space)
        self._cache: dict[bytes, tuple[ClosedGraph, int]] = {}
        self._cache_fingerprint: object = None

    def plan(self, latents: th.Tensor, action_masks: np.ndarray | None = None) -> np.ndarray:
        """:param action_masks: the env's, in MaskablePPO's layout; by default the model's prediction of them"""
        is_legal = None if action_masks is None else self._convert_masks(action_masks, len(latents))
        return self.actions[self._compute_action_values(latents, is_legal).argmax(axis=1)]

    def action_values(self, latents: th.Tensor) -> th.Tensor:
        """:return: the best discounted return after each action, as (batch, actions); for an illegal one, less than any"""
        values = self._compute_action_values(latents, None)
        is_legal = values > -np.inf
        lowest = values.min(axis=1, keepdims=True, where=is_legal, initial=np.inf)
        return th.as_tensor(np.where(is_legal, values, lowest - self.model.reward_scale.item()), device=latents.device)

    def _convert_masks(self, action_masks: np.ndarray, batch_size: int) -> np.ndarray:
        masks, choice_count = np.asarray(action_masks, dtype=bool), int(self._mask_columns.max()) + 1
        if masks.size != batch_size * choice_count:
            raise ValueError(f"action_masks must have the shape {(batch_size, choice_count)}, but has {masks.shape}.")
        is_legal = masks.reshape(batch_size, -1)[:, self._mask_columns].all(axis=2)
        if not is_legal.any(axis=1).all():
            raise ValueError(f"action_masks allows no action in row {is_legal.any(axis=1).argmin()}.")
        return is_legal

    def _predict_legal_actions(self, latents: th.Tensor) -> np.ndarray:
        support = self.model.dynamics.support
        if not support.has_action_masks:
            return np.ones((len(latents), self.n_actions), dtype=bool)
        return support.predict_action_masks(latents, self.model.action_space)[:, self._mask_columns].all(axis=2)

    @th.inference_mode()
    def _compute_action_values(self, latents: th.Tensor, is_legal: np.ndarray | None) -> np.ndarray:
        """:return: as (batch, actions), with -inf for illegal actions"""
        predicted, keys = self._predict_legal_actions(latents), self._compute_keys(latents)
        is_legal = predicted if is_legal is None else is_legal
        is_cacheable = (is_legal == predicted).all(axis=1) & self._validate_cache()
        values, uncached_rows = np.empty((len(keys), self.n_actions), dtype=np.float32), []
        for row, key in enumerate(keys):
            graph, state = self._cache.get(key, (None, 0)) if is_cacheable[row] else (None, 0)
            # A search from this state that prunes would give different values from the graph of an earlier one
            if graph is not None and graph.is_within_width(state, self.max_width):
                values[row] = graph.action_values[state]
            else:
                uncached_rows.append(row)
        if not uncached_rows:
            return values
        # Equal rows are searched once
        row_hashes = hash_rows(np.c_[latents[uncached_rows].flatten(1).cpu().numpy(), is_legal[uncached_rows]])
        representatives = dict(zip(row_hashes, uncached_rows, strict=True))
        for rows in map(list, itertools.batched(representatives.values(), _ROOTS_PER_SEARCH, strict=False)):
            with limit_threads(self.model.dynamics):
                search_graph = self._search(latents[rows], [keys[row] for row in rows], is_legal[rows])
            action_values = search_graph.solve(self.max_depth)
            values[rows] = action_values[search_graph.root_states]
            if is_cacheable[rows].any():
                self._update_cache(search_graph.get_closed_states(action_values, is_cacheable[rows]))
        values[uncached_rows] = values[[representatives[row_hash] for row_hash in row_hashes]]
        return values

    def _validate_cache(self) -> bool:
        """Clear the cache if anything that its values depend on has changed. :return: whether it may be used"""
        dynamics, value_function = self.model.dynamics, self.value_function
        if not (dynamics.has_discrete_latents and isinstance(value_function, nn.Module | None)):
            return False
        # The contents, since a tensor's version counter misses writes through ``.data``
        hasher, modules = xxh3_128(), [dynamics] if value_function is None else [dynamics, value_function]
        for module in itertools.chain.from_iterable(root.modules() for root in modules):
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None:
                    hasher.update(tensor.numpy(force=True).tobytes())
        fingerprint = modules, hasher.digest(), self.model.reward_scale.item(), self.gamma, self.max_depth
        if fingerprint != self._cache_fingerprint:
            self._cache, self._cache_fingerprint = {}, fingerprint
        return True

    def _update_cache(self, entries: dict[bytes, tuple[ClosedGraph, int]]) -> None:
        self._cache |= entries
        if len(self._cache) > _MAX_CACHED_STATES:
            self._cache = dict(itertools.islice(self._cache.items(), len(self._cache) - _MAX_CACHED_STATES // 2, None))

    def _compute_keys(self, latents: th.Tensor) -> list[bytes]:
        return hash_rows(self.model.dynamics.compute_state_keys(latents, self.resolution))

    def _compute_horizon_values(self, latents: th.Tensor) -> np.ndarray:
        if self.value_function is None or not len(latents):
            return np.zeros(len(latents), dtype=np.float32)
        return self.value_function(latents.to(self.model.device, th.float32)).flatten().cpu().numpy()

    def _search(self, latents: th.Tensor, keys: list[bytes], is_legal: np.ndarray) -> SearchGraph:
        graph, root_count = SearchGraph(keys, self._compute_horizon_values(latents)), len(keys)
        frontier = _Frontier(graph.root_states, np.arange(root_count), np.zeros(root_count), np.ones(root_count))
        for depth in range(1, self.max_depth + 1):
            latents, frontier = self._expand(graph, latents, frontier, is_legal)
            values = self._compute_horizon_values(latents)
            graph.horizon_values.append(values)
            if depth == self.max_depth or not len(latents):
                break
            if len(latents) > self.max_width and np.bincount(frontier.root_indices).max() > self.max_width:
                order = np.lexsort((-(frontier.path_returns + frontier.path_discounts * values), frontier.root_indices))
                root_indices = frontier.root_indices[order]
                is_kept = np.arange(len(order)) - np.searchsorted(root_indices, root_indices) < self.max_width
                # In their original order, so that one root's pruning does not reorder the states of another
                kept = np.sort(order[is_kept])
                latents, frontier = latents[kept], _Frontier(*(array[kept] for array in frontier))
            is_legal = self._predict_legal_actions(latents)
        return graph

    def _expand(
        self, graph: SearchGraph, latents: th.Tensor, frontier: _Frontier, is_legal: np.ndarray
    ) -> tuple[th.Tensor, _Frontier]:
        """Add the frontier's edges to the graph. :return: the states that are new"""
        dynamics, actions, state_bytes = self.model.dynamics, self._encoded_actions.to(self.model.device), latents[0].nbytes
        max_bytes = len(latents) * self.n_actions * (2 * state_bytes + _BYTES_PER_STATE)
        check_available_memory(max_bytes, "The search's next step", "Lower max_width.")
        pass_size = max(_BYTES_PER_PASS // (self.n_actions * state_bytes), 1)
        new_latents, new_frontiers = [], []
        for start in range(0, len(latents), pass_size):
            rows = slice(start, start + pass_size)
            next_latents, scaled_rewards, termination_logits = dynamics.predict_successors(latents[rows], actions)
            if bounds := dynamics.support.get_latent_bounds(latents[rows]):
                low, high = (bound[:, None] for bound in bounds)
                next_latents = next_latents.unflatten(0, (-1, self.n_actions)).clamp(low, high).flatten(0, 1)
            rewards = dynamics.support.clamp_rewards(scaled_rewards * self.model.reward_scale).cpu().numpy()
            terminations = dynamics.support.compute_termination_probabilities(termination_logits).cpu().numpy()
            is_allowed = is_legal[rows].ravel()
            rewards, discounts = np.where(is_allowed, rewards, -np.inf), self.gamma * (1 - terminations)
            root_indices = frontier.root_indices[rows].repeat(self.n_actions)
            is_followed = is_allowed & (terminations < dynamics.termination_threshold)
            successors, new_rows = graph.add_states(self._compute_keys(next_latents), root_indices, is_followed)
            tables = (array.reshape(-1, self.n_actions) for array in (successors, rewards, discounts))
            graph.edges.append(Edges(frontier.states[rows], *tables))
            parents = start + new_rows // self.n_actions
            weights = frontier.path_discounts[parents]
            returns = frontier.path_returns[parents] + weights * rewards[new_rows]
            new_latents.append(next_latents.index_select(0, th.from_numpy(new_rows).to(next_latents.device)))
            weights = weights * discounts[new_rows]
            new_frontiers.append(_Frontier(successors[new_rows], root_indices[new_rows], returns, weights))
        if len(new_latents) == 1:
            return new_latents[0], new_frontiers[0]
        return th.cat(new_latents), _Frontier(*map(np.concatenate, zip(*new_frontiers, strict=True)))
