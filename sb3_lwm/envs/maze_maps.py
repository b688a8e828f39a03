"""Random maps in the style of the Value Iteration Networks data set (Tamar et al., 2016), and distances on them."""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from sb3_lwm.envs.jit import compile_kernel

# (row, column) offsets, clockwise from north
MOVES = np.array([(-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)])
UNREACHABLE = -1


@compile_kernel
def compute_distances(walls: np.ndarray, row: int, column: int) -> np.ndarray:
    """:return: the shortest path length from the given cell to every cell, or UNREACHABLE. All border cells must be walls."""
    width = walls.shape[1]
    blocked = walls.ravel()
    offsets = MOVES[:, 0] * width + MOVES[:, 1]
    distances = np.full(walls.size, UNREACHABLE, dtype=np.int64)
    queue = np.empty(walls.size, dtype=np.int64)
    queue[0] = row * width + column
    distances[queue[0]] = 0
    head, tail = 0, 1
    while head < tail:
        cell = queue[head]
        head += 1
        for offset in offsets:
            neighbor = cell + offset
            if distances[neighbor] == UNREACHABLE and not blocked[neighbor]:
                distances[neighbor] = distances[cell] + 1
                queue[tail] = neighbor
                tail += 1
    return distances.reshape(walls.shape)


@compile_kernel
def _generate_obstacles(
    walls: np.ndarray, goal: np.ndarray, max_obstacles: int, next_double: Callable[[int], float], state: int
) -> None:
    size = len(walls)
    walls[:] = True
    walls[1:-1, 1:-1] = False
    for _ in range(1 + int(next_double(state) * max_obstacles)):
        row, column, radius = int(next_double(state) * size), int(next_double(state) * size), int(next_double(state) * 2)
        if abs(row - goal[0]) + abs(column - goal[1]) > radius:
            walls[max(row - radius, 0) : row + radius + 1, column] = True
            walls[row, max(column - radius, 0) : column + radius + 1] = True


@compile_kernel
def _generate_maps(
    walls: np.ndarray,
    goals: np.ndarray,
    agents: np.ndarray,
    indices: np.ndarray,
    levels: np.ndarray,
    next_double: Callable[[int], float],
    state_addresses: np.ndarray,
) -> None:
    size = walls.shape[1]
    # 40 attempts at 16x16, and the same density of walls at other sizes
    max_obstacles = round(40 * size * size / 256)
    for row, index in enumerate(indices):
        state, max_distance = state_addresses[row], levels[index] or size * size
        starts = np.empty(0, dtype=np.int64)
        while len(starts) == 0:
            for axis in range(2):
                goals[index, axis] = 1 + int(next_double(state) * (size - 2))
            _generate_obstacles(walls[index], goals[index], max_obstacles, next_double, state)
            distances = compute_distances(walls[index], goals[index, 0], goals[index, 1]).ravel()
            starts = np.flatnonzero((distances > 0) & (distances <= max_distance))
        agents[index, 0], agents[index, 1] = divmod(starts[int(next_double(state) * len(starts))], size)


def generate_maps(
    walls: np.ndarray,
    goals: np.ndarray,
    agents: np.ndarray,
    indices: np.ndarray,
    levels: np.ndarray,
    rngs: Sequence[np.random.Generator],
) -> None:
    """
    Give each env at ``indices`` a new map, and a uniform start within ``levels[index]`` moves of its goal (0: no limit).

    :param rngs: one for each of ``indices``
    """
    # Numba takes 10 us to unbox a Generator, twice the time of a map, so the kernel uses NumPy's ctypes interface.
    # next_double is valid only for states of its own BitGenerator class.
    start = 0
    for _, group in groupby((rng.bit_generator for rng in rngs), key=type):
        interfaces = [bit_generator.ctypes for bit_generator in group]
        addresses = np.array([interface.state_address for interface in interfaces])
        _generate_maps(
            walls, goals, agents, indices[start : start + len(addresses)], levels, interfaces[0].next_double, addresses
        )
        start += len(addresses)
