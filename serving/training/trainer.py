"""The training loop of the reference DLRM, for a log that is held in memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from embedding_backend.base.errors import InputError
from serving.logs.criteo import Log
from serving.logs.layout import DENSE_COLUMNS, ID_COLUMNS
from serving.quality import auc, log_loss
from serving.training.checkpoint import Checkpoint
from serving.training.defaults import MIN_COUNT
from serving.training.dlrm import DenseNet, log1p_transform
from serving.training.growing_tables import GrowingTables
from serving.training.schedule import LearningRateSchedule

_BOTTOM = (64, 16)
_TOP = (64, 1)
_DENSE_RATE = 3e-3  # Adam
_SPARSE_RATE = 0.04  # Adagrad
_STEPS = 600  # batches are sized to give about this many steps, within these limits:
_BATCH_LIMITS = (4, 512)
_WARMUP_SHARE = 0.05
_DECAY_SHARE = 0.5
_MEASURED_SHARE = 0.2
_SMALLEST_SPREAD = 0.1  # a count that barely varies is not blown up by standardising


@dataclass(frozen=True)
class Trained:
    """A checkpoint and the figures of its run.

    `auc` and `log_loss` are progressive validation: each of the last `measured_rows` rows of the
    shuffled log was scored before the model was updated on it.
    """

    checkpoint: Checkpoint
    rows: int
    ids_seen: int
    ids_admitted: int
    measured_rows: int
    auc: float  # NaN if the measured rows are all of one class
    log_loss: float


def train(
    log: Log,
    *,
    min_count: int = MIN_COUNT,
    seed: int = 0,
    on_progress: Callable[[int, int], None] | None = None,
) -> Trained:
    """Make one shuffled pass over `log`, calling `on_progress(rows done, rows)` after each step."""
    if log.labels is None:
        raise InputError("the log has no label column, and training needs one")
    if not len(log):
        raise InputError("the log has no rows")
    if min_count < 1:
        raise InputError(f"the minimum count must be at least 1, not {min_count}")
    if seed < 0:
        raise InputError(f"the seed must not be negative, but is {seed}")

    random = np.random.default_rng(seed)
    order = random.permutation(len(log))
    size = int(np.clip(len(log) // _STEPS, *_BATCH_LIMITS))
    steps = math.ceil(len(log) / size)
    decay = round(steps * _DECAY_SHARE)
    schedule = LearningRateSchedule(
        warmup_steps=round(steps * _WARMUP_SHARE), decay_start=steps - decay + 1, decay_steps=decay
    )

    with _reproducible(int(random.integers(2**63))):
        labels = torch.tensor(log.labels, dtype=torch.float32)
        dense = log1p_transform(torch.tensor(log.dense, dtype=torch.float32))
        mean = dense.mean(0)
        spread = dense.std(0, correction=0).clamp(min=_SMALLEST_SPREAD)
        tables = GrowingTables(log.ids, _BOTTOM[-1], min_count, random)
        net = _new_net(labels)
        optimiser = torch.optim.Adam(net.parameters(), fused=True)
        scores = np.empty(len(log), np.float32)

        for step, start in enumerate(range(0, len(log), size), 1):
            batch = order[start : start + size]
            tables.count(batch)
            embeddings = torch.from_numpy(tables.lookup(batch)).requires_grad_()
            logits = net((dense[batch] - mean) / spread, embeddings)[:, 0]
            scores[batch] = torch.sigmoid(logits.detach()).numpy()

            # Summed, so that an id's gradient does not depend on the batch size.
            loss = binary_cross_entropy_with_logits(logits, labels[batch], reduction="sum")
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            optimiser.param_groups[0]["lr"] = _DENSE_RATE * schedule.factor(step)
            optimiser.step()
            assert embeddings.grad is not None
            tables.update(batch, embeddings.grad.numpy(), _SPARSE_RATE * schedule.factor(step))
            if on_progress:
                on_progress(start + len(batch), len(log))

        optimiser.zero_grad()
        _fold_standardising(net, mean, spread)

    measured = order[-math.ceil(len(log) * _MEASURED_SHARE) :]
    return Trained(
        Checkpoint(tables.export(ID_COLUMNS), net.eval()),
        rows=len(log),
        ids_seen=tables.seen,
        ids_admitted=tables.admitted,
        measured_rows=len(measured),
        auc=auc(log.labels[measured], scores[measured]),
        log_loss=log_loss(log.labels[measured], scores[measured]),
    )


@contextmanager
def _reproducible(seed: int) -> Iterator[None]:
    """Seed torch and use one thread, so that sums keep their order; then restore both."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)


def _new_net(labels: Tensor) -> DenseNet:
    """Make a net that starts near the log's click rate, which a short run is slow to reach."""
    net = DenseNet(len(DENSE_COLUMNS), len(ID_COLUMNS), _BOTTOM, _TOP)
    rate = (labels.sum() + 1) / (len(labels) + 2)
    net.state_dict()[f"top.{len(_TOP) - 1}.bias"].fill_(torch.logit(rate))
    return net


def _fold_standardising(net: DenseNet, mean: Tensor, spread: Tensor) -> None:
    """Make the first layer take x where it was trained on (x - mean) / spread."""
    weights = net.state_dict()
    weights["bottom.0.weight"] /= spread
    weights["bottom.0.bias"] -= weights["bottom.0.weight"] @ mean
