"""The options of `open_tables`. They change how fast a lookup is, and never what it returns."""

import os
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from embedding_backend.base.validation import PARSED_SEPARATELY, Positive, Switch, check_fields
from embedding_backend.cache.size import parse_size
from embedding_backend.cache.strategies import STEPS_PER_EPOCH, Strategy


@dataclass(frozen=True)
class TableOptions:
    """The one declaration of each option: its name, its type and its default.

    `Engine.load`, a model's config and `ctrserve serve --set` take whatever is declared here.
    """

    cache: str | int | None = field(default=None, metadata=PARSED_SEPARATELY)
    host_cache: str | int | None = field(default=None, metadata=PARSED_SEPARATELY)
    eviction: Strategy | None = None
    steps_per_epoch: Positive = STEPS_PER_EPOCH
    hot_set: str | os.PathLike[str] | None = field(default=None, metadata=PARSED_SEPARATELY)
    misses: Literal["auto", "staged", "zero-copy"] = "auto"
    cuda_graphs: Switch = True
    # How many instances share this machine's memory, which automatic sizes are divided by.
    instances: Positive = 1
    # The URL of a remote store. It may hold a password, so no message shows it.
    store: str | None = field(default=None, repr=False, metadata=PARSED_SEPARATELY)
    # A server takes a batch that sleeps for 3 s to be hung, hence the upper limit.
    store_timeout_ms: Annotated[int, Meta(ge=1, le=2000)] = 500
    # How many of the instances are on this one's GPU. By default they all are.
    instances_on_gpu: Positive | None = None
    threads: Annotated[int, Meta(ge=1, le=1024)] = 1
    large_pages: Switch = False  # for zero-copy misses
    device_index: Switch = False  # for zero-copy misses

    def __post_init__(self) -> None:
        parse_size(self.cache, "cache")
        parse_size(self.host_cache, "host_cache")
        check_fields(self)
