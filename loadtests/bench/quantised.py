"""What fp16 and int8 rows, and an int8 dense part, cost in AUC on a labelled Criteo log.

    python -m loadtests.bench.quantised LOG

Five models are trained, each with another fifth of the rows held out, and converted to each type.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedding_backend.base.arrays import Array
from embedding_backend.store.codecs import CODECS
from serving.convert.pipeline import convert, read_source
from serving.convert.spec import Spec
from serving.logs.criteo import Log, read_log
from serving.quality import auc, log_loss
from serving.scoring.engine import Engine
from serving.training.checkpoint import save_checkpoint
from serving.training.trainer import train

FOLDS = 5
DENSE_INT8 = "int8-dense"  # with fp32 rows


@dataclass(frozen=True)
class FoldResult:
    """How one type of model did on one fold's held-out rows."""

    table_bytes: int
    auc: float
    log_loss: float
    largest_change: float  # in a score, from the fp32 model's


def measure(log: Log, folder: Path) -> dict[str, list[FoldResult]]:
    """Train a model for each fold, convert it to each type, and return the results by type."""
    if log.labels is None:
        raise SystemExit("the log needs labels")
    results: dict[str, list[FoldResult]] = defaultdict(list)
    for fold in range(FOLDS):
        held = np.arange(len(log)) % FOLDS == fold
        path = folder / "model.safetensors"
        trained = train(Log(log.labels[~held], log.dense[~held], log.ids[~held]), seed=0)
        save_checkpoint(trained.checkpoint, path)
        scores = {}
        labels = log.labels[held]
        _write_rows(log, ~held, folder / "trained.tsv")
        for dtype in (*CODECS, DENSE_INT8):
            source = read_source(path).with_dtype(dtype if dtype in CODECS else "fp32")
            calibration = None if dtype in CODECS else folder / "trained.tsv"
            converted = convert(source, Spec(), folder, dtype, calibration=calibration)
            scores[dtype] = Engine.load(converted.folder).predict(log.dense[held], log.ids[held])
            size = sum(table.rows * table.row_bytes for table in converted.schema.tables)
            result = FoldResult(
                table_bytes=size,
                auc=auc(labels, scores[dtype]),
                log_loss=log_loss(labels, scores[dtype]),
                largest_change=float(np.abs(scores[dtype] - scores["fp32"]).max()),
            )
            results[dtype].append(result)
    return results


def _write_rows(log: Log, chosen: Array, path: Path) -> None:
    """Write the chosen rows as a Criteo log, with a label of 0, for calibration."""
    with path.open("w") as file:
        for dense, ids in zip(log.dense[chosen].tolist(), log.ids[chosen].tolist(), strict=True):
            print(0, *dense, *(f"{key % (1 << 64):08x}" for key in ids), sep="\t", file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log", type=Path)
    log = read_log(parser.parse_args().log)
    with tempfile.TemporaryDirectory() as folder:
        results = measure(log, Path(folder))
    print(
        "| type | rows' size | saved | AUC | AUC change (range) | log loss | largest score change |"
    )
    print("|---|---|---|---|---|---|---|")
    fp32_bytes = sum(fold.table_bytes for fold in results["fp32"])
    fp32_aucs = np.array([fold.auc for fold in results["fp32"]])
    for dtype, folds in results.items():
        sizes = np.array([fold.table_bytes for fold in folds])
        aucs = np.array([fold.auc for fold in folds])
        losses = np.array([fold.log_loss for fold in folds])
        changes = np.array([fold.largest_change for fold in folds])
        saved = 1 - sizes.sum() / fp32_bytes
        moved = aucs - fp32_aucs
        print(
            f"| {dtype} | {sizes.mean() / 1e3:,.0f} kB | {saved:.1%} | {aucs.mean():.6f} "
            f"| {moved.mean():+.1e} ({moved.min():+.1e} to {moved.max():+.1e}) "
            f"| {losses.mean():.6f} | {changes.max():.1e} |"
        )


if __name__ == "__main__":
    main()
