"""The cell types of a grid world, and a binary code for each."""

import numpy as np

from sb3_lwm.models.grid import MAX_CELL_TYPES

# 2**8 candidate codes leave a choice even for MAX_CELL_TYPES
_MAX_SEARCHED_BITS = 8


def label_cells(planes: np.ndarray, pixels: list[np.ndarray]) -> np.ndarray:
    """
    :param pixels: the pixel value of each cell type. New ones are appended, in order of first appearance.
    :return: for (batch, channels, height, width), the type of each cell, flattened
    """
    channels = np.moveaxis(planes, 1, 0).reshape(planes.shape[1], -1)
    labels, is_unlabeled = np.zeros(channels.shape[1], dtype=np.uint8), np.ones(channels.shape[1], dtype=bool)
    for cell_type in range(MAX_CELL_TYPES):
        if cell_type == len(pixels):
            pixels.append(channels[:, is_unlabeled.argmax()].copy())
        is_unlabeled &= (channels != pixels[cell_type][:, None]).any(axis=0)
        labels += is_unlabeled
        if not is_unlabeled.any():
            return labels
    raise ValueError(
        f"The grid objective takes up to {MAX_CELL_TYPES} cell types, but these images, read as "
        f"(channels, height, width) = {planes.shape[1:]}, have more distinct pixels. Use another objective."
    )


def choose_codes(n_types: int, n_bits: int, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """
    Greedily concentrate the bit flips of observed changes in few bits, so that a move flips the same bits on any
    background, and the transition model generalizes to rare neighborhoods. The all-zero code is reserved for padding.

    :param before: the types of a sample of cells
    :param after: their types one step later
    :return: distinct codes, as (type, bit)
    """
    if n_types >= 2**n_bits:
        raise ValueError(
            f"This data has {n_types} cell types, too many for {n_bits} bits. "
            f"Set latent_dim to {n_types.bit_length()} or more in model_kwargs."
        )
    adjacency = np.zeros((n_types, n_types), dtype=bool)
    adjacency[before, after] = adjacency[after, before] = True
    np.fill_diagonal(adjacency, False)
    counts = np.bincount(before, minlength=n_types)
    # Codes are chosen as XOR offsets from ``origin``. Frequent types get few set bits, which speeds up training.
    origin = np.arange(n_bits) == n_bits - 1
    candidates = (np.arange(2 ** min(n_bits, _MAX_SEARCHED_BITS))[:, None] >> np.arange(n_bits)) & 1 == 1
    candidates = candidates[(candidates != origin).any(axis=1)]
    codes, is_coded, flip_counts = np.zeros((n_types, n_bits), dtype=bool), np.zeros(n_types, dtype=bool), np.zeros(n_bits)
    for _ in range(n_types):
        cell_type = np.lexsort((counts, adjacency.any(axis=1), (adjacency & is_coded).any(axis=1), ~is_coded))[-1]
        totals = flip_counts + (candidates[:, None] != codes[adjacency[cell_type] & is_coded]).sum(axis=1)
        # The concave cost favors bits that already flip. Ties go to the code that leaves those bits unset.
        best = np.lexsort((candidates.sum(axis=1), candidates @ flip_counts, np.sqrt(totals).sum(axis=1).round(6)))[0]
        codes[cell_type], is_coded[cell_type], flip_counts = candidates[best], True, totals[best]
        candidates = np.delete(candidates, best, axis=0)
    return codes ^ origin
