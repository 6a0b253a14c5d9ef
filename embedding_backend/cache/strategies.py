"""The names of the eviction strategies. `policy` has their rules, and needs numba."""

from typing import Literal, get_args

Strategy = Literal["adaptive", "lru", "lfu", "epoch-lru", "epoch-lfu", "custom"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
STEPS_PER_EPOCH = 1000  # batches, by default
