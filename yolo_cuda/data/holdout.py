"""Which photos to hold out for validation. Hashes of the file names decide, so every run and machine agrees."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from yolo_cuda.data.identity import name_bytes
from yolo_cuda.data.records import Record

HELD_OUT_FRACTION = 0.2
MAX_HELD_OUT = 2_000


def hold_out(pools: Sequence[list[Record]], groups: Mapping[Path, int], barred: set[int]) -> set[int]:
    """Chooses a fifth of each pool.

    Args:
        pools: The photos to choose from.
        groups: For each photo, a key that it shares with its twins, which stay together.
        barred: The groups that must not be held out.

    Returns:
        The groups that are held out.
    """
    sizes = Counter(groups.values())
    held: set[int] = set()
    decided = set(barred)
    for pool in pools:
        fraction = min(HELD_OUT_FRACTION, MAX_HELD_OUT / max(len(pool), 1))
        for has_boxes in (True, False):  # apart, or a set of mostly background might hold out no box
            photos = dict.fromkeys(record.photo for record in pool if bool(len(record.boxes)) == has_boxes)
            ranked = [groups[photo] for photo in sorted(photos, key=_rank)]
            held |= _choose(ranked, sizes, fraction, decided, at_least_one=has_boxes)
            decided.update(ranked)
    return held


def _rank(photo: Path) -> bytes:
    return hashlib.sha256(name_bytes(photo)).digest()


def _choose(ranked: list[int], sizes: Counter[int], fraction: float, decided: set[int], at_least_one: bool) -> set[int]:
    """`ranked` has each photo's group. A photo without twins goes by its rank among all, whatever the twins do."""
    count = max(round(fraction * len(ranked)), at_least_one and len(ranked) > 1)
    chosen = {group for group in ranked[:count] if sizes[group] == 1 and group not in decided}
    # Twins go by their last member, so that those come first which their names alone would all hold out.
    groups = list(dict.fromkeys(reversed(ranked)))[::-1]
    free = [group for group in groups if group not in decided]
    room = round(fraction * sum(sizes[group] > 1 for group in ranked))
    for group in free:
        if 1 < sizes[group] <= room:
            chosen.add(group)
            room -= sizes[group]
    if at_least_one and not chosen and len(groups) > 1:
        chosen.update(free[:1])
    return chosen
