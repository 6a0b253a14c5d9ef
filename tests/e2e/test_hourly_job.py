"""Train, convert, serve, train on, and update from the new checkpoint under load."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from serving import Client, Engine
from serving.logs.criteo import read_log
from serving.training.checkpoint import TrainedTable, load_checkpoint, save_checkpoint
from serving.training.dlrm import log1p_transform
from serving.training.synthetic import write_synthetic_log
from serving.training.trainer import train
from tests.support.checkpoints import Job, last_delta
from tests.support.servers import ctrserve, eventually, serve

pytestmark = pytest.mark.server

MIN_COUNT, CLIENTS, TOLERANCE = 3, 2, 1e-5


def trained_on(checkpoint, log):
    """Take a step on more rows with the dense part frozen, and evict a hot id that they lack."""
    columns = list(zip(checkpoint.tables, log.ids.T, strict=True))
    looked_up = np.hstack([table.lookup(ids) for table, ids in columns])
    embeddings = torch.from_numpy(looked_up).requires_grad_()
    logits = checkpoint.net(log1p_transform(torch.tensor(log.dense)), embeddings)[:, 0]
    labels = torch.tensor(log.labels, dtype=torch.float32)
    binary_cross_entropy_with_logits(logits, labels, reduction="sum").backward()
    steps = np.split(embeddings.grad.numpy(), len(columns), axis=1)
    tables = []
    for (table, seen), step in zip(columns, steps, strict=True):
        ids = np.union1d(table.ids, seen)
        rows, counts = table.lookup(ids), np.zeros(len(ids), np.int64)
        counts[np.searchsorted(ids, table.ids)] = table.counts
        np.subtract.at(rows, np.searchsorted(ids, seen), step)
        np.add.at(counts, np.searchsorted(ids, seen), 1)
        idle = ~np.isin(ids, seen)
        kept = ~(idle & (counts == counts[idle].max(initial=0)))
        tables.append(TrainedTable(table.name, ids[kept], rows[kept], counts[kept]))
    return replace(checkpoint, tables=tuple(tables))


def expected_delta(*checkpoints):
    delta = {}
    for pair in zip(*(checkpoint.tables for checkpoint in checkpoints), strict=True):
        old, new = (
            {
                int(key): row.tobytes()
                for key, row, count in zip(table.ids, table.rows, table.counts, strict=True)
                if count >= MIN_COUNT
            }
            for table in pair
        )
        changed = sorted(key for key, _ in new.items() - old.items())
        delta[pair[0].name] = (changed, sorted(old.keys() - new.keys()))
    return delta


def test_a_server_under_load_takes_the_next_checkpoint_as_its_changed_rows(tmp_path):
    for name, rows, seed in (("first.tsv", 600, 0), ("more.tsv", 40, 1)):
        write_synthetic_log(tmp_path / name, rows, seed)
    log, first, second = read_log(tmp_path / "first.tsv"), tmp_path / "1", tmp_path / "2"
    save_checkpoint(train(log, min_count=1).checkpoint, first)
    job = Job(tmp_path)
    job.convert(first, "--min-count", MIN_COUNT)
    request = (log.dense[:200], log.ids[:200])
    before = Engine.load(job.model).predict(*request)
    replies, stop = [[] for _ in range(CLIENTS)], threading.Event()

    def send(own):
        with Client(server.grpc, "m") as client:
            while not stop.wait(0.02):
                own.append(client.predict(*request))

    def all_get(expected):
        for sender in senders:
            assert not sender.done(), sender.exception()
        return all(own and np.abs(own[-1] - expected).max() <= TOLERANCE for own in replies)

    with serve(job.model.parent, "--cache=20%", "--threads=1") as server:
        with ThreadPoolExecutor(CLIENTS) as pool:
            senders = [pool.submit(send, own) for own in replies]
            try:
                eventually(lambda: all_get(before), 200)
                old = load_checkpoint(first)
                save_checkpoint(new := trained_on(old, read_log(tmp_path / "more.tsv")), second)
                after = Engine.load(job.fresh(second)).predict(*request)
                assert "Published delta 1" in ctrserve("update", job.model, second).stdout
                eventually(lambda: all_get(after), 200)
            finally:
                stop.set()
        for sender in senders:
            sender.result()

    assert np.abs(after - before).max() > 100 * TOLERANCE
    for own in replies:
        is_new = [np.abs(scores - after).max() <= TOLERANCE for scores in own]
        assert is_new == sorted(is_new)
        for scores in own[: is_new.index(True)]:
            np.testing.assert_allclose(scores, before, atol=TOLERANCE, rtol=0)
    delta = last_delta(job.model / "1")
    assert delta == expected_delta(old, new)
    changed, deleted = (sum(len(each[part]) for each in delta.values()) for part in (0, 1))
    assert 0 < deleted < changed < sum((table.counts >= MIN_COUNT).sum() for table in new.tables)
    assert job.update(second) == {}
