"""
Geometry, motion and ray casting of Pyramids, compiled over a batch of envs.

Each collider is an axis-aligned square or wall. A heading of 0 points along +z, and turning right increases it.
"""

from functools import partial

import numpy as np

from sb3_lwm.envs.jit import compile_kernel

# Object types, in the order of a ray's one-hot encoding. MISS is the flag that follows.
BRICK, WALL, GOAL, SWITCH_OFF, SWITCH_ON, STONE, MISS = range(7)
ABSENT = -1
HALF_WIDTHS = np.array([2.25, 0.0, 1.0, 2.0, 2.0, 2.25])
AGENT_HALF_WIDTH = 0.5
# An env's object slots. The target is absent until the switch is on, then the brick pyramid, then the gold cube.
SWITCH_SLOT, TARGET_SLOT, N_SLOTS = 0, 1, 8
# Columns of the agents' array
X, Z, VX, VZ, HEADING = range(5)

ARENA_HALF_WIDTH = 49.5
ROOM_SPACING, SPAWN_RANGE = 30.0, 11.9
DROP_DISTANCE = 5.0
IDLE, FORWARD, BACK, RIGHT, LEFT = range(5)
TICKS_PER_STEP, TICK_SECONDS, IMPULSE, DRAG, TURN_PER_TICK = 5, 0.02, 2.0, 2.0, np.radians(4.0)
TOP_SPEED = IMPULSE * (1 - DRAG * TICK_SECONDS) / (DRAG * TICK_SECONDS)
RAY_LENGTH = 35.0
RAY_ANGLES = np.radians(np.concatenate([np.linspace(-spread, spread, 7) for spread in (70, 65, 75)]))
RAY_SIZE = 8
OBSERVATION_SIZE = len(RAY_ANGLES) * RAY_SIZE + 4


def _build_walls() -> np.ndarray:
    """:return: rows of (x, z, half extent in x, half extent in z)"""
    along_z = [(side * (ARENA_HALF_WIDTH + 0.5), 0.0, 0.5, ARENA_HALF_WIDTH + 1) for side in (-1, 1)]
    along_z += [
        (x, side * (near + far) / 2, 0.5, (far - near) / 2)
        for x in (-16.5, 16.5)
        for side in (-1, 1)
        for near, far in ((9.0, 24.0), (35.0, ARENA_HALF_WIDTH))
    ]
    return np.array(along_z + [(z, x, half_z, half_x) for x, z, half_x, half_z in along_z])


WALLS = _build_walls()


@compile_kernel
def _overlaps_wall(x: float, z: float, half_width: float) -> bool:
    for wall in range(len(WALLS)):
        if abs(x - WALLS[wall, 0]) < WALLS[wall, 2] + half_width and abs(z - WALLS[wall, 1]) < WALLS[wall, 3] + half_width:
            return True
    return False


@compile_kernel
def _find_colliding_slot(x: float, z: float, half_width: float, positions: np.ndarray, object_types: np.ndarray) -> int:
    for slot in range(N_SLOTS):
        distance = max(abs(x - positions[slot, 0]), abs(z - positions[slot, 1]))
        if object_types[slot] != ABSENT and distance < HALF_WIDTHS[object_types[slot]] + half_width:
            return slot
    return ABSENT


@compile_kernel
def _drop_cube(agent: np.ndarray, positions: np.ndarray, object_types: np.ndarray, direction: float) -> None:
    """Replace the brick pyramid by the cube, at the first collision-free position, starting at angle ``direction``."""
    object_types[TARGET_SLOT] = ABSENT
    for attempt in range(16):
        x = positions[TARGET_SLOT, 0] + DROP_DISTANCE * np.sin(direction + attempt * np.pi / 8)
        z = positions[TARGET_SLOT, 1] + DROP_DISTANCE * np.cos(direction + attempt * np.pi / 8)
        slot = _find_colliding_slot(x, z, HALF_WIDTHS[GOAL], positions, object_types)
        is_free = slot == ABSENT and not _overlaps_wall(x, z, HALF_WIDTHS[GOAL])
        if is_free and np.hypot(x - agent[X], z - agent[Z]) >= DROP_DISTANCE:
            positions[TARGET_SLOT, 0], positions[TARGET_SLOT, 1] = x, z
            break
    object_types[TARGET_SLOT] = GOAL


@compile_kernel
def _move_along_axis(
    agent: np.ndarray, axis: int, positions: np.ndarray, object_types: np.ndarray, drop_direction: float
) -> bool:
    """Move along one axis for one tick, or stop at a collision. :return: whether it is with the gold cube"""
    previous_position = agent[X + axis]
    agent[X + axis] += agent[VX + axis] * TICK_SECONDS
    slot = _find_colliding_slot(agent[X], agent[Z], AGENT_HALF_WIDTH, positions, object_types)
    if slot == ABSENT and not _overlaps_wall(agent[X], agent[Z], AGENT_HALF_WIDTH):
        return False
    agent[X + axis], agent[VX + axis] = previous_position, 0.0
    object_type = WALL if slot == ABSENT else object_types[slot]
    if object_type == SWITCH_OFF:
        object_types[SWITCH_SLOT], object_types[TARGET_SLOT] = SWITCH_ON, BRICK
    elif object_type == BRICK:
        _drop_cube(agent, positions, object_types, drop_direction)
    return object_type == GOAL


@compile_kernel
def step_agents(
    agents: np.ndarray, positions: np.ndarray, object_types: np.ndarray, drop_directions: np.ndarray, actions: np.ndarray
) -> np.ndarray:
    """Apply one action in each env, in place. :return: which agents touched the gold cube"""
    is_success = np.zeros(len(agents), dtype=np.bool_)
    for env_index, action in enumerate(actions):
        agent = agents[env_index]
        impulse = IMPULSE * (int(action == FORWARD) - int(action == BACK))
        for _ in range(TICKS_PER_STEP):
            agent[HEADING] += TURN_PER_TICK * (int(action == RIGHT) - int(action == LEFT))
            agent[VX] = (agent[VX] + impulse * np.sin(agent[HEADING])) * (1 - DRAG * TICK_SECONDS)
            agent[VZ] = (agent[VZ] + impulse * np.cos(agent[HEADING])) * (1 - DRAG * TICK_SECONDS)
            for axis in range(2):
                is_success[env_index] |= _move_along_axis(
                    agent, axis, positions[env_index], object_types[env_index], drop_directions[env_index]
                )
    return is_success


@partial(compile_kernel, inline="always")
def _compute_entry_distance(x: float, z: float, half_x: float, half_z: float, inverse_x: float, inverse_z: float) -> float:
    """:return: the distance along a ray from the origin to a box centered on (x, z), by the slab method"""
    entry_distance = max(x * inverse_x - half_x * abs(inverse_x), z * inverse_z - half_z * abs(inverse_z))
    exit_distance = min(x * inverse_x + half_x * abs(inverse_x), z * inverse_z + half_z * abs(inverse_z))
    return entry_distance if 0 <= entry_distance <= exit_distance else RAY_LENGTH


@compile_kernel
def compute_observations(
    agents: np.ndarray, positions: np.ndarray, object_types: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """:return: the observations of the envs at ``indices``"""
    observations = np.zeros((len(indices), OBSERVATION_SIZE), dtype=np.float32)
    for row, env_index in enumerate(indices):
        x, z, vx, vz, heading = agents[env_index]
        for ray, angle in enumerate(RAY_ANGLES):
            # The epsilon prevents a division by zero for a ray along an axis
            inverse_x, inverse_z = 1 / (np.sin(heading + angle) + 1e-30), 1 / (np.cos(heading + angle) + 1e-30)
            min_distance, hit_type = RAY_LENGTH, MISS
            for wall in range(len(WALLS)):
                distance = _compute_entry_distance(
                    WALLS[wall, 0] - x, WALLS[wall, 1] - z, WALLS[wall, 2], WALLS[wall, 3], inverse_x, inverse_z
                )
                if distance < min_distance:
                    min_distance, hit_type = distance, WALL
            for slot in range(N_SLOTS):
                object_type = object_types[env_index, slot]
                if object_type != ABSENT:
                    half_width = HALF_WIDTHS[object_type]
                    offset_x, offset_z = positions[env_index, slot, 0] - x, positions[env_index, slot, 1] - z
                    distance = _compute_entry_distance(offset_x, offset_z, half_width, half_width, inverse_x, inverse_z)
                    if distance < min_distance:
                        min_distance, hit_type = distance, object_type
            observations[row, ray * RAY_SIZE + hit_type] = 1.0
            observations[row, (ray + 1) * RAY_SIZE - 1] = min_distance / RAY_LENGTH
        observations[row, -4] = object_types[env_index, SWITCH_SLOT] == SWITCH_ON
        # Rightward, upward (always 0 in two dimensions) and forward
        observations[row, -3] = (vx * np.cos(heading) - vz * np.sin(heading)) / TOP_SPEED
        observations[row, -1] = (vx * np.sin(heading) + vz * np.cos(heading)) / TOP_SPEED
    return observations
