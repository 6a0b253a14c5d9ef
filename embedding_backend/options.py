"""Settings that change how fast a lookup is, and never what it returns."""

import os
from dataclasses import dataclass, field

from embedding_backend.base.errors import InputError
from embedding_backend.cache.policy import STEPS_PER_EPOCH
from embedding_backend.cache.size import parse_size

MISS_PATHS = ("auto", "staged", "zero-copy")
LONGEST_STORE_TIMEOUT_MS = 2000  # a server takes a batch that sleeps for 3 s to be hung


@dataclass(frozen=True)
class TableOptions:
    """The keyword arguments of `open_tables`; docs/cache.md describes each."""

    cache: str | int | None = None
    host_cache: str | int | None = None
    eviction: str | None = None
    steps_per_epoch: int = STEPS_PER_EPOCH
    hot_set: str | os.PathLike[str] | None = None
    misses: str = "auto"
    cuda_graphs: bool = True
    instances: int = 1  # how many share this machine's memory, for automatic sizes
    store: str | None = field(default=None, repr=False)  # a URL, which may hold a password
    store_timeout_ms: int = 500

    def __post_init__(self) -> None:
        parse_size(self.cache, "cache")
        parse_size(self.host_cache, "host_cache")
        if self.misses not in MISS_PATHS:
            raise InputError(f"misses must be auto, staged or zero-copy, not {self.misses!r}")
        if type(self.instances) is not int or self.instances < 1:
            raise InputError(f"instances must be a whole number above 0, not {self.instances!r}")
        timeout = self.store_timeout_ms
        if type(timeout) is not int or not 1 <= timeout <= LONGEST_STORE_TIMEOUT_MS:
            raise InputError(
                f"store_timeout_ms must be a whole number from 1 to {LONGEST_STORE_TIMEOUT_MS:,}, "
                f"not {timeout!r}"
            )
