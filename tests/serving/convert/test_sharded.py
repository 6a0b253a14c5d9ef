"""TorchRec's sharded state dicts, from torch.save and from torchsnapshot."""

import json

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from embedding_backend.base.errors import InputError
from embedding_backend.store import writer
from serving.convert.pipeline import read_source
from tests.serving.convert.test_torchrec import assert_scores
from tests.support.states import SIZES, assert_same_model, torchrec_state
from tests.support.torchrec_saves import (
    ONE_RANK,
    TABLES,
    TWO_RANKS,
    as_rank,
    save_sharded,
    save_snapshot,
    sorted_state,
)

pytestmark = pytest.mark.filterwarnings("ignore:Please use DTensor")

STATE, LATER = torchrec_state(), torchrec_state(seed=1)
ORDER = {"tables": ",".join(SIZES)}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 7 * 16)


def test_one_rank_needs_no_order_since_its_modules_are_listed(tmp_path, repo, run):
    run(save_sharded(tmp_path / "model.pt", STATE, ONE_RANK, 0))
    assert_scores(repo, STATE)


def test_a_list_of_other_modules_gives_no_order(tmp_path):
    state = sorted_state(STATE)
    del state._metadata[TABLES[0].removesuffix(".weight")]
    torch.save(state, tmp_path / "model.pt")
    assert not read_source(tmp_path / "model.pt").ordered


@pytest.mark.parametrize(
    "form", ["rank{rank}-step{step}.pt", "step{step}-{rank}.pt", "rank{rank}/step{step}.pt"]
)
def test_each_ranks_file_finds_the_others_of_its_step(tmp_path, form):
    for step, state in enumerate((STATE, LATER)):
        for rank in range(2):
            path = tmp_path / form.format(rank=rank, step=step)
            path.parent.mkdir(exist_ok=True)
            save_sharded(path, state, TWO_RANKS, rank)
    assert_same_model(read_source(tmp_path / form.format(rank=0, step=0)), STATE)
    assert_same_model(read_source(tmp_path / form.format(rank=1, step=1)), LATER)


def test_one_rank_of_two_is_refused(tmp_path, repo, run):
    path = save_sharded(tmp_path / "rank0.pt", STATE, TWO_RANKS, 0)
    with pytest.raises(InputError, match=r"on other ranks.*torch\.distributed\.checkpoint\.save"):
        run(path)
    (tmp_path / "rank1.pt").write_bytes(path.read_bytes()[:-99])
    with pytest.raises(InputError, match=r"rank1\.pt cannot be read .* truncated"):
        run(path)
    assert not repo.exists()


def test_a_later_step_that_is_half_written_does_no_harm(tmp_path):
    for rank in range(2):
        path = save_sharded(tmp_path / f"rank{rank}-step1.pt", STATE, TWO_RANKS, rank)
        (tmp_path / f"rank{rank}-step2.pt").write_bytes(path.read_bytes()[:-99])
    assert_same_model(read_source(path), STATE)


def test_ranks_of_different_steps_are_refused(tmp_path, run):
    for rank, state in enumerate((STATE, LATER)):
        save_sharded(tmp_path / f"rank{rank}.pt", state, TWO_RANKS, rank)
    with pytest.raises(InputError, match="not of one model at one step"):
        run(tmp_path / "rank0.pt")


def test_dtensors_split_unevenly_over_three_ranks(tmp_path):
    for rank in range(3):
        with as_rank(rank, 3):
            mesh, tables = init_device_mesh("cpu", (3,)), {}
            for key in TABLES:
                whole = STATE[key]
                tables[key] = DTensor.from_local(
                    whole.chunk(3)[rank].clone(),
                    mesh,
                    [Shard(0)],
                    shape=whole.shape,
                    stride=whole.stride(),
                )
            torch.save(STATE | tables, tmp_path / f"{rank}.pt")
    assert_same_model(read_source(tmp_path / "2.pt"), STATE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_snapshot(tmp_path, repo, run, dtype):
    state = {key: tensor.to(dtype) for key, tensor in STATE.items()}
    run(save_snapshot(tmp_path / "snap", state))
    assert_scores(repo, {key: tensor.float() for key, tensor in state.items()})


def test_a_sharded_snapshot_needs_its_order(tmp_path):
    folder = save_snapshot(tmp_path / "snap", sorted_state(STATE), TWO_RANKS)
    assert not read_source(folder).ordered
    assert_same_model(read_source(folder, None, ORDER), STATE)
    with pytest.raises(InputError, match=r"name the checkpoint in it: .*snap"):
        read_source(tmp_path)


def test_sorted_shards_need_their_order_even_if_the_layers_are_not_sorted(tmp_path):
    state = {key: STATE[key] for key in sorted(TABLES)} | STATE
    assert not read_source(save_snapshot(tmp_path / "snap", state, TWO_RANKS)).ordered


@pytest.mark.parametrize("name", [".snapshot_metadata", "batched/*1"])
def test_a_snapshots_missing_or_truncated_file_is_named(tmp_path, run, name):
    folder = save_snapshot(tmp_path / "snap", STATE, TWO_RANKS)
    (path,) = folder.glob(name)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match=f"{path.name} is truncated"):
        run(folder)
    path.unlink()
    with pytest.raises(InputError, match=f"{path.name} is missing"):
        run(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"location": "../x"}, "outside the folder"), ({"shape": [31, 4]}, "bytes for the shape")],
)
def test_a_snapshots_metadata_is_checked(tmp_path, run, change, cause):
    path = save_snapshot(tmp_path / "snap", STATE) / ".snapshot_metadata"
    metadata = json.loads(path.read_text())
    metadata["manifest"][f"0/model/{TABLES[0]}"] |= change
    path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=cause):
        run(path.parent)
