"""The requests to a named model: a replayed log, or else the example in its config.

Ids cannot be drawn from the tables, since the model's own graph turns its inputs into them.
"""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from embedding_backend.base.errors import InputError
from loadtests.generator.replay import first_parts
from loadtests.generator.wire import Tensors, Traffic, encoded, memory_of
from loadtests.generator.workload import Workload
from serving.logs.named import read_named
from serving.protocol.named import NamedSignature, rows_of, take_rows

LOG_BYTES = 250 << 20  # in each worker; joining the rows takes up to as much again


def check_workload(signature: NamedSignature, workload: Workload) -> None:
    """Refuse the options that a named model cannot follow."""
    if workload.repository or workload.shapes_ids:
        raise InputError(
            f"{workload.model} takes its own inputs, so its ids cannot be made up: drop "
            "--repository, --ids N, --skew, --drift and --unknown, and give --log"
        )
    if not signature.batched and workload.rows != Workload.rows:
        raise InputError(f"{workload.model} is unbatched, so requests go as they are: drop --rows")


def open_named_traffic(
    workload: Workload, signature: NamedSignature, parameters: Mapping[str, str], start_share: float
) -> Traffic:
    """Open one worker's traffic, as it goes on the wire, from some way into the log."""
    given: Iterable[Tensors]
    if workload.log:
        chunks = read_named(Path(workload.log), signature, workload.log_ids)
        given = (request.tensors for chunk in chunks for request in chunk.requests)
    else:
        given = [signature.example_in(parameters)]
    sent = ({name: encoded(signature.to_wire(a)) for name, a in each.items()} for each in given)
    requests = list(first_parts(sent, _memory, LOG_BYTES))
    if signature.batched:
        rows = NamedRows(requests, start_share, np.random.default_rng([workload.seed, 2]))
        if signature.shared:
            return lambda count, now: signature.as_shared_call(rows(count, now))
        return rows
    turns = itertools.islice(itertools.cycle(requests), int(start_share * len(requests)), None)
    return lambda _rows, _now: next(turns)


def _memory(request: Tensors) -> int:
    return sum(map(memory_of, request.values()))


class NamedRows:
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

    def __len__(self) -> int:
        return int(self._ends[-1])

    def of_one_shape(self) -> Self:
        """Return the traffic of the commonest shapes alone. Empty sequences come last."""

        def merit(group: Tensors) -> tuple[bool, int]:
            return all(array.size for array in group.values()), rows_of(group)

        return type(self)([max(self._groups, key=merit)], 0, self._rng)
