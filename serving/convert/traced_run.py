"""One run of a live module under a `DataFlow`, and the runs that take its other branches."""

import dis
import warnings
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from embedding_backend.base.errors import InputError
from serving.convert.dataflow import (
    FIRST_COPY,
    FROM_IDS,
    FROM_VALUES,
    FROM_WHOLE_NUMBERS,
    DataFlow,
    History,
    Unfollowable,
)
from serving.convert.example import Embedding, Example, look_up, unsupported_module

_MOST_RUNS = 2000


@dataclass(frozen=True)
class Argument:
    """The ids or the offsets that reached a table."""

    values: Tensor
    origins: Tensor
    source: int
    history: History


@dataclass(frozen=True)
class LookupCall:
    """One call of a table during a run of the module."""

    table: Embedding
    ids: Argument
    offsets: Argument | None
    output: Tensor
    is_feature: bool  # whether its ids are the input's; any other lookup stays in the graph


class FollowedRun(Protocol):
    """A run under a `DataFlow`, which can be repeated with some branches going the other way."""

    flow: DataFlow

    @property
    def graph(self) -> tuple[int, ...]: ...

    def run(self) -> Any: ...

    def with_inverted(self, inverted: tuple[int, ...]) -> Self: ...


class TracedRun:
    """A run of a module on a copy of its example. `ids` and `inverted` are as in `DataFlow`.

    `numbers[k]` numbers the elements of leaf k, if it is a tensor that could be ids. `jagged` does
    so for each key of a KeyedJaggedTensor, by leaf and key.
    """

    def __init__(
        self, example: Example, ids: Tensor | None = None, inverted: tuple[int, ...] = ()
    ) -> None:
        self.example, self.ids, self.inverted = example, ids, inverted
        self.flow = flow = DataFlow(ids, inverted)
        self.calls: list[LookupCall] = []
        self.numbers: dict[int, Tensor] = {}
        self.jagged: dict[tuple[int, str], Tensor] = {}
        self._recipes: list[int] = []  # of everything that the features' lookups were given
        # Copies share no storage, and keep the example from a module that changes it in place.
        self._leaves = [x.clone() if torch.is_tensor(x) else x for x in example.leaves]
        for table in example.tables:
            flow.watch(table.weight, table)
        for number, leaf in enumerate(self._leaves):
            if not torch.is_tensor(leaf):
                self._number_jagged(number, leaf)
            elif leaf.dtype != torch.bool and bool((leaf % 1 == 0).all()):
                self.numbers[number] = flow.number(leaf)
            else:
                flow.mark(leaf, FROM_VALUES, hash(("leaf", number)))

    def with_inverted(self, inverted: tuple[int, ...]) -> "TracedRun":
        return TracedRun(self.example, self.ids, inverted)

    def run(self) -> Any:
        """Run the module, and return its output."""
        try:
            with self.flow.following():
                self.output = self.example.run(self._leaves, self._lookup)
        except Unfollowable as error:
            raise unsupported_module(str(error)) from error
        return self.output

    @property
    def graph(self) -> tuple[int, ...]:
        """A value that is equal for two runs if they compute their outputs in the same way."""
        return (*self._recipes, self.flow.recipe(self.output))

    def _number_jagged(self, number: int, leaf: Any) -> None:
        if not self.example.collection_features or not hasattr(leaf, "keys"):
            return
        if hasattr(leaf, "to_dict"):  # It keeps the result, so every run sees the same tensors.
            leaf.to_dict()
            for sizes in (leaf.lengths(), leaf.offsets()):
                self.flow.mark(sizes, FROM_WHOLE_NUMBERS, number)
        for key in list(leaf.keys()):
            self.flow.mark(leaf[key].offsets(), FROM_WHOLE_NUMBERS, hash((number, key)))
            self.jagged[number, key] = self.flow.number(leaf[key].values())

    def _lookup(self, table: Embedding, ids: Tensor, offsets: Tensor | None) -> Tensor:
        flow = self.flow
        with flow.paused():
            given = self._argument(ids)
            given_offsets = None if offsets is None else self._argument(offsets)
            are_copies = bool((given.origins >= FIRST_COPY).all())
            is_feature = are_copies or table in self.example.collection_features
            if is_feature:
                output = look_up(table, ids, offsets)
                self._recipes += [id(table), flow.recipe(ids), flow.recipe(offsets)]
                flow.mark(output, FROM_VALUES, hash(("lookup", len(self.calls))))
        if not is_feature:
            output = look_up(table, ids, offsets)
        with flow.paused():
            self.calls.append(LookupCall(table, given, given_offsets, output.clone(), is_feature))
        return output

    def _argument(self, tensor: Tensor) -> Argument:
        flow = self.flow
        origins = flow.origins(tensor).clone()
        return Argument(tensor.clone(), origins, flow.source(tensor), flow.history(tensor))


def require_one_graph(usual: TracedRun) -> None:
    """Refuse a module that computes in another way if a Python condition goes the other way."""
    if (source := steering_source(usual)) is not None:
        raise _branches_on(source)


def steering_source(usual: FollowedRun) -> int | None:
    """Return the source of a Python condition that changes what is computed, if there is one.

    A branch that only raises an error is a check of the input, and one that only logs is harmless.
    """
    known = {recipe for recipe, _ in usual.flow.branches}
    waiting: list[tuple[tuple[int, ...], int]]  # the branches to invert, and the first's source
    waiting = [((place,), source) for place, (_, source) in enumerate(usual.flow.branches)]
    for _ in range(_MOST_RUNS):
        if not waiting:
            return None
        inverted, source = waiting.pop()
        other = usual.with_inverted(inverted)
        try:
            with warnings.catch_warnings(action="ignore"):
                other.run()
        except Exception as error:
            if isinstance(error, InputError) or not _is_deliberate(error):
                return source
            skipped = set()
        else:
            if other.graph != usual.graph or len(other.flow.escapes) > len(usual.flow.escapes):
                return source
            skipped = known
        for place, (recipe, _) in enumerate(other.flow.branches):
            if place > inverted[-1] and recipe not in skipped:
                waiting.append(((*inverted, place), source))
    return max(source for _, source in usual.flow.branches)


def _is_deliberate(error: Exception) -> bool:
    """Tell whether an error comes from a `raise` or an `assert`, and not from an operator."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    assert last is not None
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _branches_on(source: int) -> InputError:
    if source == FROM_IDS:
        return unsupported_module(
            "its code has a branch on its ids, and only the example's side of it would be served. "
            "Move that step out, and pass the ids it gives"
        )
    return unsupported_module(
        "its code has a branch on its input's values, and only the example's side of it would be "
        "served. Write the branch with torch.where"
    )
