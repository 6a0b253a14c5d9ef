"""The requests to a named model: a replayed log, or else the example in its config.

Ids cannot be drawn from the tables, since the model's own graph turns its inputs into them.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from embedding_backend.base.errors import InputError
from loadtests.generator.traffic import Tensors, Traffic, check_rows
from loadtests.generator.workload import Workload
from serving.logs.ids import IdFormat
from serving.logs.named import read_named
from serving.protocol.named import NamedSignature, rows_of, take_rows
from serving.protocol.settings import config_parameters

LOG_VALUES = 20_000_000  # in each worker; parsing more would delay the start for minutes


def check_workload(
    signature: NamedSignature, config: Mapping[str, Any], workload: Workload
) -> None:
    """Refuse the options that a named model cannot follow."""
    if workload.repository or workload.shapes_ids:
        raise InputError(
            f"{workload.model} takes its own inputs, so its ids cannot be made up: drop "
            "--repository, --ids N, --skew, --drift and --unknown, and give --log"
        )
    if signature.batched:
        check_rows(config, workload)
    elif workload.rows != Workload.rows:
        raise InputError(f"{workload.model} is unbatched, so requests go as they are: drop --rows")


def open_named_traffic(
    workload: Workload, signature: NamedSignature, config: dict[str, Any], start_share: float
) -> Traffic:
    """Open one worker's traffic, as it goes on the wire, from some way into the log."""
    if workload.log:
        requests = _logged(workload, signature)
    else:
        requests = [signature.example_in(config_parameters(config))]
    requests = [{name: signature.to_wire(a) for name, a in each.items()} for each in requests]
    if signature.batched:
        return _Rows(requests, start_share, np.random.default_rng([workload.seed, 2]))
    turns = itertools.islice(itertools.cycle(requests), int(start_share * len(requests)), None)
    return lambda _rows, _now: next(turns)


def _logged(workload: Workload, signature: NamedSignature) -> list[Tensors]:
    id_format = IdFormat(workload.id_format) if workload.id_format else None
    requests, values = [], 0
    for chunk in read_named(Path(workload.log), signature, id_format):
        requests += [request.tensors for request in chunk.requests]
        values += sum(a.size for request in chunk.requests for a in request.tensors.values())
        if values >= LOG_VALUES:
            break
    return requests


class _Rows:
    """`Traffic` that gives a batched model's rows in order, over and over.

    A request's rows must have the same shapes, so each set of shapes has its own rows, and is
    chosen in proportion to their number.
    """

    def __init__(
        self, requests: list[Tensors], start_share: float, rng: np.random.Generator
    ) -> None:
        groups: dict[object, list[Tensors]] = {}
        for request in requests:
            groups.setdefault(tuple(a.shape[1:] for a in request.values()), []).append(request)
        self._groups = [
            {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            for parts in groups.values()
        ]
        self._sizes = np.array([rows_of(group) for group in self._groups])
        self._ends = self._sizes.cumsum()
        self._next = (start_share * self._sizes).astype(np.int64)
        self._rng = rng

    def __call__(self, rows: int, _now: float) -> Tensors:
        group = np.searchsorted(self._ends, self._rng.integers(self._ends[-1]), side="right")
        numbers = (self._next[group] + np.arange(rows)) % self._sizes[group]
        self._next[group] += rows
        return take_rows(self._groups[group], numbers)
