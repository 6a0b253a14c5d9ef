"""Which axes of a module's inputs may vary, found by running it on its example at other sizes."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from serving.convert.modules.call import ModuleCall, as_tensors
from serving.convert.modules.export import Axis, exportable
from serving.convert.modules.plain_lookups import PlainLookups
from serving.convert.named.analysis import CheckedRequest
from serving.protocol.named import Tensors, take_rows

_MOST_ROWS = 16  # that are kept of an example
_MOST_GROUPS = 200  # that are tried, of the axes that have one size
# Sizes far from the example's show a Python condition on a size.
_MANY_ROWS = 300
_LONG = (33, 130, 600)
_HUGE_ID = 1 << 56  # too large for a float, and for a size that anything could be given


@dataclass(frozen=True)
class AxisGroup:
    """Axes that vary together, and what the module gives at other sizes of them."""

    axes: tuple[Axis, ...]
    checked: list[CheckedRequest]

    @property
    def is_batch(self) -> bool:
        return any(axis == 0 for _, axis in self.axes)


def small_example(call: ModuleCall) -> CheckedRequest:
    """Return the example with few rows, but not with one, since `squeeze` treats that apart."""
    example = call.example
    sizes = {array.shape[:1] for array in example.values()}
    changed = None
    if len(sizes) == 1 and max(sizes) > (_MOST_ROWS,):
        changed = _tried(call, take_rows(example, slice(_MOST_ROWS)))
    elif (1,) in sizes and all(len(a) == 1 for a in example.values() if a.ndim):
        changed = _repeated(call, example, _first_axes(example), 2)
    return changed or CheckedRequest(example, call.outputs(example))


def other_values(call: ModuleCall, example: Tensors) -> list[CheckedRequest]:
    """Try the example's shapes with other values: each input shuffled, or zero as padding is."""
    rng = np.random.default_rng(0)
    shuffled = {n: rng.permutation(a) if a.ndim else a for n, a in example.items()}
    reversed_rows = {n: a[::-1].copy() if a.ndim else a for n, a in example.items()}
    halved = {n: (a / 2).astype(a.dtype) for n, a in example.items()}
    zeroed = {n: np.asarray(a * (rng.random(a.shape) < 0.5)) for n, a in example.items()}
    requests = [shuffled, reversed_rows, halved, zeroed]
    return [found for request in requests if (found := _tried(call, request))]


def huge_ids(call: ModuleCall, example: Tensors, name: str) -> list[CheckedRequest]:
    """Try raw 64-bit ids of both signs in one input, as a module that hashes them accepts."""
    if example[name].dtype != np.int64:
        return []
    ids = np.random.default_rng(0).integers(_HUGE_ID, 2 * _HUGE_ID, example[name].shape)
    return [found for sign in (1, -1) if (found := _tried(call, example | {name: sign * ids}))]


def varying_axes(call: ModuleCall, example: Tensors) -> list[AxisGroup]:
    """Find the axes at whose other sizes the module runs. A later axis of size 1 is fixed."""
    firsts = _first_axes(example)
    groups = _batch_groups(call, example, [firsts]) or _batch_groups(
        call, example, list(_by_size(example, firsts).values())
    )
    # A first axis may also vary with a later one, as where offsets are [tables, rows].
    taken = {axis for group in groups for axis in group.axes}
    every = [(name, axis) for name, array in example.items() for axis in range(array.ndim)]
    for size, axes in _by_size(example, [axis for axis in every if axis not in taken]).items():
        # A module that picks columns accepts more of them too, but not fewer.
        other = size - 1 if size > 2 else size + 1
        left = set(axes)
        for group in itertools.islice(_subsets(axes), _MOST_GROUPS):
            if left.issuperset(group) and _tried(call, _resized(example, group, other)):
                left -= set(group)
                lengths = dict.fromkeys((other, 1, size + 1, *_LONG))
                tried = (_tried(call, _resized(example, group, n)) for n in lengths)
                groups.append(AxisGroup(group, [found for found in tried if found]))
    return groups


def _tried(call: ModuleCall, request: Tensors) -> CheckedRequest | None:
    request = {name: np.array(array, order="C") for name, array in request.items()}
    try:
        # This form comes first, since it refuses bad offsets that torch's kernels would trust.
        with exportable(call.module, PlainLookups()):
            call(as_tensors(request))
        return CheckedRequest(request, call.outputs(request))
    except Exception:  # A module may refuse a request in any way.
        return None


def _first_axes(example: Tensors) -> list[Axis]:
    return [(name, 0) for name, array in example.items() if array.ndim]


def _by_size(example: Tensors, axes: list[Axis]) -> dict[int, list[Axis]]:
    found: dict[int, list[Axis]] = {}
    for name, axis in axes:
        if (size := example[name].shape[axis]) > 1:
            found.setdefault(size, []).append((name, axis))
    return found


def _subsets(axes: list[Axis]) -> Iterator[tuple[Axis, ...]]:
    """Yield each axis alone, then all, then pairs, then all but one, and so on."""
    counts = range(1, len(axes) + 1)
    for count in dict.fromkeys(itertools.chain(*zip(counts, reversed(counts), strict=True))):
        yield from itertools.combinations(axes, count)


def _resized(example: Tensors, axes: Collection[Axis], size: int) -> Tensors:
    request = dict(example)
    for name, axis in axes:
        # The values come in another order at each pass, so that both ends of a sequence differ.
        own = example[name].shape[axis]
        places = np.arange(size)
        request[name] = request[name].take((places + places // own) % own, axis)
    return request


def _batch_groups(call: ModuleCall, example: Tensors, groups: list[list[Axis]]) -> list[AxisGroup]:
    found = []
    for axes in groups:
        if axes and (doubled := _repeated(call, example, axes, 2)):
            sizes = [len(example[name]) for name, _ in axes]
            others = [_repeated(call, example, axes, _MANY_ROWS // max(1, min(sizes)) + 1)]
            if len(set(sizes)) == 1:
                others += [_tried(call, _resized(example, axes, n)) for n in (1, 3)]
            found.append(AxisGroup(tuple(axes), [doubled, *filter(None, others)]))
    return found


def _repeated(
    call: ModuleCall, example: Tensors, axes: Collection[Axis], times: int
) -> CheckedRequest | None:
    """Repeat each row. Flat ids then still agree with their lengths, and with their offsets."""
    names = [name for name, _ in axes]
    repeated = example | {name: example[name].repeat(times, axis=0) for name in names}
    counts = {len(example[name]) for name in names}
    ended = {  # offsets, of which the last is the number of ids
        name: repeated[name][: 1 - times] * times
        for name in names
        if (a := example[name]).ndim == 1 and a.dtype.kind == "i" and len(a) > 1
        if a[0] == 0 and a[-1] in counts and (np.diff(a) >= 0).all()
    }
    return (_tried(call, repeated | ended) if ended else None) or _tried(call, repeated)
