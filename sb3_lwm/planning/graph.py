"""The graph that a search builds, and finite-horizon value iteration on it."""

from typing import NamedTuple

import numpy as np

# The index of every terminal state
_TERMINAL = 0


class Edges(NamedTuple):
    """Expanded states. The other arrays have the shape (state, action)."""

    states: np.ndarray
    successors: np.ndarray
    # -inf for an illegal action
    rewards: np.ndarray
    discounts: np.ndarray


class ClosedGraph(NamedTuple):
    """All the states that one root can reach, each expanded, so that the action values are exact for every one."""

    action_values: np.ndarray
    successors: dict[int, list[int]]

    def is_within_width(self, state: int, max_width: int) -> bool:
        """:return: whether a breadth-first search from ``state`` finds at most ``max_width`` new states at each depth"""
        visited, frontier = {_TERMINAL, state}, {state}
        while 0 < len(frontier) <= max_width < len(self.successors) + 1 - len(visited):
            frontier = set().union(*map(self.successors.__getitem__, frontier)) - visited
            visited |= frontier
        return len(frontier) <= max_width


class SearchGraph:
    """
    States by index, in the order of their discovery. Roots share no state, so that one's result does not depend on another.

    :param root_keys: one for each root
    :param root_values: each root's value with no step left
    """

    def __init__(self, root_keys: list[bytes], root_values: np.ndarray) -> None:
        self.root_states = np.arange(1, len(root_keys) + 1)
        self.state_count = len(root_keys) + 1
        self.edges: list[Edges] = []
        # Batches, by state index: the value with no step left, and the root
        self.horizon_values = [np.zeros(1, dtype=np.float32), root_values]
        self._root_indices = [np.zeros(1, dtype=np.int64), np.arange(len(root_keys))]
        self._states_by_root = [{key: state} for state, key in enumerate(root_keys, start=1)]

    def add_states(
        self, keys: list[bytes], root_indices: np.ndarray, is_followed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """:return: each key's state, which is terminal unless ``is_followed``, and the first row of each new state"""
        states, new_rows, tables, roots = [_TERMINAL] * len(keys), [], self._states_by_root, root_indices.tolist()
        next_state = self.state_count
        for row in is_followed.nonzero()[0].tolist():
            states[row] = state = tables[roots[row]].setdefault(keys[row], next_state)
            if state == next_state:
                new_rows.append(row)
                next_state += 1
        self.state_count, new = next_state, np.array(new_rows, dtype=np.int64)
        self._root_indices.append(root_indices[new])
        return np.array(states), new

    def _merge_edges(self) -> tuple[Edges, np.ndarray, np.ndarray]:
        """:return: all edges, each state's root, and the states that were not expanded"""
        self.edges = [Edges(*map(np.concatenate, zip(*self.edges, strict=True)))]
        is_leaf = np.ones(self.state_count, dtype=bool)
        is_leaf[self.edges[0].states] = is_leaf[_TERMINAL] = False
        return self.edges[0], np.concatenate(self._root_indices), is_leaf.nonzero()[0]

    def solve(self, horizon: int) -> np.ndarray:
        """:return: each expanded state's action values over ``horizon`` steps, as (state, action)"""
        (states, *tables), root_indices, leaves = self._merge_edges()
        # Actions first, because NumPy reduces over a short last axis slowly
        successors, rewards, discounts = (np.ascontiguousarray(table.T) for table in tables)
        values = np.concatenate(self.horizon_values, dtype=np.float32)

        def compute_minimum(samples: np.ndarray, sample_states: np.ndarray) -> np.ndarray:
            minima = np.full(len(self.root_states), np.inf, dtype=np.float32)
            np.minimum.at(minima, root_indices[sample_states], samples)
            return minima

        # With steps left, a leaf is valued as if each step had the worst reward and discount in its root's graph. That is a
        # lower bound on every expanded state, whatever the sign of the rewards.
        if len(leaves):
            is_legal, leaf_roots = rewards > -np.inf, root_indices[leaves]
            min_reward, min_discount, negated_max_discount = (
                compute_minimum(np.where(is_legal, table, np.inf).min(axis=0), states)
                for table in (rewards, discounts * (successors != _TERMINAL), -discounts)
            )
            lower_bounds = compute_minimum(values[1:], np.arange(1, self.state_count))
        for _ in range(horizon):
            backed_up = rewards + discounts * values.take(successors)
            best = backed_up.max(axis=0)
            if len(leaves):
                lower_bounds = min_reward + np.minimum(min_discount * lower_bounds, -negated_max_discount * lower_bounds)
                values[leaves] = lower_bounds.take(leaf_roots)
            elif np.array_equal(best, values[states]):
                break
            values[states] = best
        action_values = np.zeros((self.state_count, len(successors)), dtype=np.float32)
        action_values[states] = backed_up.T
        return action_values

    def get_closed_states(self, action_values: np.ndarray, is_selected: np.ndarray) -> dict[bytes, tuple[ClosedGraph, int]]:
        """:return: by key, the states of those selected roots that reach no leaf"""
        edges, root_indices, leaves = self._merge_edges()
        entries: dict[bytes, tuple[ClosedGraph, int]] = {}
        for root_index in np.setdiff1d(is_selected.nonzero()[0], root_indices[leaves]):
            rows = root_indices[edges.states] == root_index
            successors = dict(zip(edges.states[rows].tolist(), edges.successors[rows].tolist(), strict=True))
            graph = ClosedGraph(action_values, successors)
            entries |= {key: (graph, state) for key, state in self._states_by_root[root_index].items()}
        return entries
