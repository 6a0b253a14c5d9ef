"""State dicts of TorchRec's quantised inference models."""

import pytest
import torch

from embedding_backend.base.errors import InputError
from serving.convert.pipeline import read_source
from tests.serving.convert.test_torchrec import assert_scores
from tests.support.states import SIZES, assert_same_model, saved, torchrec_state
from tests.support.torchrec_saves import TABLES, packed_tensors, quantise
from tests.support.writers import read

STATE = torchrec_state()
KINDS = ("int8", "int4", "int2", "fp16", "fp32")


def quantised(*kinds, state=STATE, **options):
    """Return a state dict with each table of its kind, and the floating-point one that it means."""
    pairs = {k: quantise(state[k], kind, **options) for k, kind in zip(TABLES, kinds, strict=True)}
    return (state | {key: pair[part] for key, pair in pairs.items()} for part in range(2))


def test_each_table_has_its_own_type(tmp_path, repo, run):
    stored, meant = quantised("int8", "int4", "fp16")
    kernels = "sparse_arch.embedding_bag_collection.tbes.0."
    stored[kernels + "D_offsets"] = torch.arange(4)
    stored[kernels + "index_remappings_array"] = torch.empty(0, dtype=torch.int32)
    printed = run(saved(tmp_path, stored))
    assert_scores(repo, meant)
    assert "Table item is quantised, and is read as int4 rows 4 wide" in printed


@pytest.mark.parametrize("kernels", [0, 1, 2])
@pytest.mark.parametrize("last_kind", ["int8", "int4"])
def test_tables_that_may_be_grouped_by_kernel_need_their_order(tmp_path, last_kind, kernels):
    stored, _ = quantised("int8", "int8", last_kind)
    for number in range(kernels):
        stored[f"sparse_arch.embedding_bag_collection.tbes.{number}.D_offsets"] = torch.arange(2)
    is_one_kernel = kernels == 1 or (kernels == 0 and last_kind == "int8")
    assert read_source(saved(tmp_path, stored)).ordered == is_one_kernel


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("alignment", [1, 16])
@pytest.mark.parametrize("width", [4, 8, 12, 64])
def test_the_type_is_told_from_the_bytes(tmp_path, kind, width, alignment):
    rows = torch.randn(20, width, generator=torch.Generator().manual_seed(width))
    stored, meant = quantise(rows, kind, alignment)
    path = saved(tmp_path, {"embedding_bags.t.weight": stored})
    assert list(read(path, dim=width)["embedding_bags.t"].values()) == meant.tolist()


@pytest.mark.parametrize("bits", [4, 2])
def test_torchrecs_tensors_of_packed_codes(tmp_path, bits):
    stored, meant = quantised(*[f"int{bits}"] * 3)
    with packed_tensors() as wrap:
        path = saved(tmp_path, stored | {key: wrap(stored[key], bits) for key in TABLES})
    assert_same_model(read_source(path), meant)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16])
def test_scales_that_are_kept_apart(tmp_path, dtype):
    stored, meant = quantised(*["int8"] * 3, alignment=1)
    for key in TABLES:
        scale, bias, stored[key] = stored[key].tensor_split([2, 4], dim=1)
        stored[f"{key}_qscale"] = scale.contiguous().view(dtype)
        stored[f"{key}_qbias"] = bias.contiguous().view(dtype)
    path = saved(tmp_path, stored)
    assert not read_source(path).ordered  # shard_quant_model lists the tables by device
    assert_same_model(read_source(path, None, {"tables": ",".join(SIZES)}), meant)


def test_bytes_that_fit_two_types_need_an_option(tmp_path):
    positive = STATE | {key: STATE[key].abs() for key in TABLES}
    stored, meant = quantised(*["fp16"] * 3, state=positive)
    path = saved(tmp_path, stored)
    with pytest.raises(InputError, match=r"--option quantised=int8\|fp16"):
        read_source(path)
    assert_same_model(read_source(path, None, {"quantised": "fp16"}), meant)


def test_bytes_of_another_layout_are_refused(tmp_path):
    path = saved(tmp_path, STATE | {TABLES[0]: torch.ones(30, 4, dtype=torch.uint8)})
    with pytest.raises(InputError, match=r"uint8 \[30, 4\].*Save the model before quantising"):
        read_source(path)


def test_tables_alone_need_their_width(tmp_path):
    stored, _ = quantised(*["int8"] * 3)
    with pytest.raises(InputError, match="--option dim=N"):
        read(saved(tmp_path, stored))
