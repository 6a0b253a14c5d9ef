"""What `predict` and `verify` print of a named model's outputs."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from embedding_backend.base.arrays import Array
from embedding_backend.base.errors import Error, InputError
from embedding_backend.formats.source import short_list
from serving.cli.console import out
from serving.logs.named_outputs import Outputs
from serving.protocol.named import NamedSignature
from serving.quality import RunningQuality
from serving.tools.named_scores import Difference


class OutputQuality:
    """The AUC and the log loss of each output that has one float a row, as a log is scored."""

    def __init__(self) -> None:
        self._incomplete: set[str] = set()
        self._outputs: dict[str, RunningQuality] = defaultdict(RunningQuality)

    def add(self, outputs: Outputs, labels: Array | None) -> None:
        for name, output in outputs.items():
            scores = output.values
            if labels is not None and scores.dtype.kind == "f" and len(scores) == len(labels):
                self._outputs[name].add(labels, scores)
            else:
                self._incomplete.add(name)

    def figures(self) -> Iterator[str]:
        """Yield a line for each output that had a label in every row. Logits have no log loss."""
        for name, quality in self._outputs.items():
            if name not in self._incomplete:
                loss = f", log loss {quality.log_loss:.6f}" if quality.are_probabilities else ""
                yield f"{name}: AUC {quality.auc:.6f}{loss}"


def compare(
    own: Outputs, reference: Outputs, origin: Path, signature: NamedSignature, tolerance: float
) -> None:
    """Print each output's error, and raise if one is too far from the reference in `origin`."""
    faults = []
    for name, expected in reference.items():
        got = own[name]
        # A file may divide an unbatched model's outputs into rows in any way.
        rows_differ = signature.batched and got.sizes.tolist() != expected.sizes.tolist()
        if rows_differ or len(got.values) != len(expected.values):
            raise InputError(
                f"the rows of {name} do not match: {origin} has {len(expected.values):,} values in "
                f"{len(expected.sizes):,} rows, but the log gets {len(got.values):,} in "
                f"{len(got.sizes):,}"
            )
        difference = Difference.between(got.values, expected.values)
        errors, worst = difference.errors, difference.worst
        largest, mean = errors.max(initial=0), errors.sum() / max(1, len(errors))
        out.print(f"{name}: largest error {largest:.2e}, mean {mean:.2e}.")
        if largest > tolerance:
            faults.append(
                f"{(errors > tolerance).sum():,} of {len(errors):,} values of {name} differ by "
                f"more than --tolerance {tolerance:g}; data row {got.row_of(worst) + 1:,} gets "
                f"{got.values[worst]!s}, and {expected.values[worst]!s} from {origin}"
            )
    if faults:
        raise Error(". ".join(faults))
    if absent := [name for name in own if name not in reference]:
        out.print(f"Not compared, since {origin} lacks them: {short_list(absent, 30)}.")
    which = f"value of {short_list(reference, 30)}" if absent else "score"
    out.print(f"Every {which} is within {tolerance:g} of {origin}.")
