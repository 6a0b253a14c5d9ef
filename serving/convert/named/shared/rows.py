"""Checking that each shared input has a row for every row, and finding an own input that has."""

from collections.abc import Sequence

import numpy as np

from embedding_backend.base.errors import InputError
from serving.convert.named.examples import Run, runs
from serving.protocol.named import NamedSignature, NamedTensor, Tensors
from serving.protocol.signature import ANY_SIZE


def find_rows_input(
    signature: NamedSignature, shared: Sequence[str], requests: Sequence[Tensors], run: Run
) -> str:
    """Return an own input whose first size is the number of rows, or refuse to share."""
    inputs = {tensor.name: tensor for tensor in signature.inputs}
    for name in shared:
        if inputs[name].shape[:1] in ((), (1,)):
            raise InputError(
                f"the graph's input {inputs[name]} never has more than one row, so it needs no "
                "`shared = true`"
            )
    own = [name for name in inputs if name not in shared]
    if not own:
        raise InputError("every input is shared, so none would tell one row from another")
    if signature.batched:
        return own[0]

    for name in shared:
        if not _has_a_row_each(inputs[name], requests, run):
            raise InputError(
                f"{name} cannot be shared, since its first axis does not look like the rows. Flat "
                "ids cannot be; give a user's ids as [rows, length]. If it does have a row for "
                "each row, give an example"
            )
    for name in own:
        sizes = {inputs[each].shape[:1] for each in (name, *shared)}
        if len(sizes) == 1 and _has_a_row_each(inputs[name], requests, run):
            lengths = ({len(request[each]) for each in (name, *shared)} for request in requests)
            if all(len(found) == 1 for found in lengths):
                return name
    raise InputError(
        "the shared inputs need one that is not shared and has as many rows as they all do, to "
        "tell how many rows a shared call has"
    )


def _has_a_row_each(tensor: NamedTensor, requests: Sequence[Tensors], run: Run) -> bool:
    """Tell an input that is led by the rows from flat ids, which may be as many by chance."""
    name, first = tensor.name, requests[0]
    for request in requests:
        if not any(output.shape[:1] == request[name].shape[:1] for output in run(request).values()):
            return False
    if tensor.shape[:1] != (ANY_SIZE,):
        return bool(tensor.shape)
    if _is_counted_by_lengths(name, requests):
        return False
    # With offsets, one more id only makes the last bag longer.
    longer = first | {name: np.concatenate([first[name], first[name][-1:]])}
    return not runs(run, longer) or _shapes(run(longer)) != _shapes(run(first))


def _is_counted_by_lengths(name: str, requests: Sequence[Tensors]) -> bool:
    integers = (n for n, array in requests[0].items() if n != name and array.dtype.kind in "iu")
    return requests[0][name].ndim == 1 and any(
        all(request[lengths].sum() == len(request[name]) for request in requests)
        for lengths in integers
    )


def _shapes(outputs: Tensors) -> list[tuple[int, ...]]:
    return [output.shape for output in outputs.values()]
