"""Checkpoints that torch.distributed.checkpoint saved in shards."""

import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

from embedding_backend.base.errors import InputError
from embedding_backend.store import writer
from tests.serving.convert.test_torchrec import assert_scores
from tests.support.states import TABLE, Payload, torchrec_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

STATE, ITEM = torchrec_state(cross=1), TABLE.format("item")
ORDER = ("--option", "tables=user,item,country")
GRID = [((0, 0), (20, 4)), ((20, 0), (30, 1)), ((20, 1), (30, 3)), ((50, 0), (0, 4))]


def sharded(folder, grid=GRID, change=lambda _: None):
    """A checkpoint in which each of the item table's shards is another rank's."""
    dcp.save(STATE, checkpoint_id=folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    chunks = metadata.state_dict_metadata[ITEM].chunks = []
    for rank, ((top, left), (rows, columns)) in enumerate(grid, 1):
        data, name, corner = io.BytesIO(), f"__{rank}_0.distcp", torch.Size((top, left))
        torch.save(STATE[ITEM][top : top + rows, left : left + columns], data)
        (folder / name).write_bytes(bytes(rank * 3001) + data.getvalue() + bytes(9))
        chunks.append(ChunkStorageMetadata(corner, torch.Size((rows, columns))))
        place = _StorageInfo(name, rank * 3001, len(data.getvalue()))
        metadata.storage_data[MetadataIndex(ITEM, corner)] = place
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_process_with_its_optimiser(tmp_path, repo, run, dtype):
    state = {key: tensor.to(dtype) for key, tensor in STATE.items()}
    optimiser = {"state": {ITEM: {"sum": STATE[ITEM], "step": torch.tensor(3)}}, "lr": 0.1}
    dcp.save({"model": state, "optimizer": optimiser}, checkpoint_id=tmp_path / "dcp")
    run(tmp_path / "dcp")
    assert_scores(repo, {key: tensor.float() for key, tensor in state.items()})


def test_shards_by_row_and_by_column(tmp_path, repo, run, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 7 * 16)
    folder = sharded(tmp_path / "dcp")
    with pytest.raises(InputError, match="do not record the order"):
        run(folder)
    run(folder, *ORDER)
    assert_scores(repo, STATE)


def place(**changes):
    return lambda metadata: vars(metadata.storage_data[MetadataIndex(ITEM, [20, 0])]).update(
        changes
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grid": GRID[:2]}, r"a shard of .*item.* is missing"),
        ({"grid": [((0, 0), (25, 4)), ((20, 0), (25, 4))]}, "overlap"),
        ({"change": place(length=1 << 50)}, r"__2_0\.distcp is truncated"),
        ({"change": place(length=8)}, "sizes that disagree"),
        ({"change": place(length=900)}, r"__2_0\.distcp cannot be read: .* damaged"),
        ({"change": place(relative_path="../x")}, "outside the folder"),
        ({"change": place(transform_descriptors=["zstd"])}, "save with the default writer"),
    ],
)
def test_metadata_is_checked_against_the_shards(tmp_path, repo, run, options, cause):
    with pytest.raises(InputError, match=cause):
        run(sharded(tmp_path / "dcp", **options), *ORDER)
    assert not repo.exists()


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp", "__3_0.distcp"])
def test_a_missing_or_truncated_file_is_named(tmp_path, run, name):
    path = sharded(tmp_path / "dcp") / name
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{name} is truncated"):
        run(path.parent, *ORDER)
    path.unlink()
    with pytest.raises(InputError, match=f"{name} is missing"):
        run(path.parent, *ORDER)


def test_no_code_runs_from_the_metadata(tmp_path, repo, run):
    def plant(metadata):
        metadata.planner_data = Payload(tmp_path / "ran")

    run(sharded(tmp_path / "dcp", change=plant), *ORDER)
    assert_scores(repo, STATE)
    assert not (tmp_path / "ran").exists()
