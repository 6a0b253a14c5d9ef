"""The rules of eviction. The GPU kernels mirror them, and share their constants.

A slot holds a `count` and the `stamp` of its last use, from which each strategy derives a
*coldness*. A newcomer takes the coldest slot of its set unless it is strictly colder itself.
Batches are probed against the cache as it was, and all changes come after, so the outcome does
not depend on the order of work within a batch.

The default, `adaptive`, takes as coldness the wait that a row's history predicts:

    HORIZON / uses + idle time

Its clock advances only when a missed id turns out to have been seen before. Hits and scans leave
it still, so frequency rules while traffic is steady; a shift in traffic makes it run, so rows that
have gone quiet lose their places. That is why it needs no ageing period. Ids outside the cache are
remembered as *ghosts*: 32 bits each of tag, time and count, in a table where the newest wins.
"""

from dataclasses import dataclass

import numpy as np

from embedding_backend.base.arrays import Int32s
from embedding_backend.base.errors import InputError
from embedding_backend.cache.strategies import STEPS_PER_EPOCH, STRATEGIES, Strategy
from embedding_backend.native.hashing import mix
from embedding_backend.native.jit import helper, kernel

ADAPTIVE, LRU, LFU, EPOCH_LRU, EPOCH_LFU, CUSTOM = range(len(STRATEGIES))

CLOCK_MASK = (1 << 30) - 1  # stamps wrap; only their differences are used
MAX_USES = 1 << 30
PRIORITY_BIAS = 1 << 31  # a priority is a uint32, kept in `count` as an int32

TICKS_PER_TURNOVER = 256  # of the adaptive clock, while as many ids return as there are slots
HORIZON = 768  # ticks: the wait expected of an id seen once
ONE_USE = 16  # adaptive counts are fixed point, so that a ghost's can fade
MAX_ADAPTIVE = 255 * ONE_USE
GHOST_HALF_LIFE = 256  # ticks
GHOST_TAG, GHOST_TIME, GHOST_COUNT = (1 << 9) - 1, (1 << 14) - 1, (1 << 8) - 1  # high to low bits

TABLE_SALT = 0x2545F4914F6CDD1D


@dataclass(frozen=True)
class Policy:
    """An eviction strategy, by its number in STRATEGIES, and its setting."""

    strategy: int = ADAPTIVE
    steps_per_epoch: int = STEPS_PER_EPOCH

    def clock_rate(self, slots: int) -> tuple[int, int]:
        """Return the clock's rate as (ticks, events): so many ticks pass in so many events.

        An event is a returning id under the adaptive strategy, and a batch under the others.
        """
        if self.strategy == ADAPTIVE:
            return TICKS_PER_TURNOVER, max(1, slots)
        # Epochs follow the order of batches, so (epoch, time) ranks rows exactly as time does.
        return 1, (self.steps_per_epoch if self.strategy == EPOCH_LFU else 1)


def choose_policy(
    eviction: Strategy | None, steps_per_epoch: int, *, has_priorities: bool
) -> Policy:
    """Return the policy asked for. The default is custom if the model has priorities."""
    if eviction is None:
        eviction = "custom" if has_priorities else "adaptive"
    if eviction == "custom" and not has_priorities:
        raise InputError("custom eviction needs a model converted with --score FILE.py:FUNCTION")
    return Policy(STRATEGIES.index(eviction), steps_per_epoch)


@helper
def slot_hash(table: int, key: int) -> np.uint64:
    """Return the hash that chooses an id's set and its ghost, and that differs between tables.

    The id is mixed before the salt is added. Otherwise ids that are multiples of the salt would
    have the same hashes in every table.
    """
    return mix(mix(key) + np.uint64(table) * np.uint64(TABLE_SALT))


@kernel
def use_scale(strategy: int) -> tuple[int, int]:
    """Return what one use adds to a count, and the value at which counts stop."""
    return (ONE_USE, MAX_ADAPTIVE) if strategy == ADAPTIVE else (1, MAX_USES)


@helper
def coldness(strategy: int, count: int, idle: int) -> int:
    """Return a row's coldness, given its count and the ticks since its last use."""
    if strategy == ADAPTIVE:
        return int(np.uint32(HORIZON * ONE_USE) // np.uint32(min(count, MAX_ADAPTIVE))) + idle
    if strategy == EPOCH_LFU:
        return (idle << 32) - count
    if strategy in (LFU, CUSTOM):
        return -count
    return idle


@helper
def _ghost(ghosts: Int32s, hashed: np.uint64) -> tuple[int, int]:
    """Return an id's place among the ghosts, and its tag."""
    bits = np.int64(hashed)
    return int((bits & 0x7FFFFFFF) * len(ghosts) >> 31), int(bits >> 32 & GHOST_TAG)


@helper
def recall(ghosts: Int32s, hashed: np.uint64, now: int) -> int:
    """Return the count of an id's ghost, faded by its age, or 0 if it has none."""
    place, tag = _ghost(ghosts, hashed)
    ghost = ghosts[place]
    if ghost >> 22 != tag:
        return 0
    idle = (now - (ghost >> 8)) & GHOST_TIME
    return int((ghost & GHOST_COUNT) * GHOST_HALF_LIFE // (GHOST_HALF_LIFE + idle))


@helper
def remember(ghosts: Int32s, hashed: np.uint64, count: int, stamp: int) -> None:
    """Write an id's ghost, in place of whichever one was there."""
    place, tag = _ghost(ghosts, hashed)
    ghosts[place] = tag << 22 | (stamp & GHOST_TIME) << 8 | min(count, GHOST_COUNT)
