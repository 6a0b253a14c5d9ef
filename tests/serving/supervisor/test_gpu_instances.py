"""Which GPUs a model's instances go on, and what each is then told of the others."""

import pytest

from serving.protocol.settings import MAX_ROWS, Settings
from serving.repository.config import parse_config
from serving.server.instance import model_options
from serving.supervisor.overrides import with_overrides
from tests.support.kept import KEPT

CONFIG = (KEPT / "model/config.pbtxt").read_text()


@pytest.mark.parametrize(
    ("device", "own_group", "gpus"),
    [
        ("cuda", "", []),
        ("cuda", "instance_group { gpus: [2, 3] }", [2, 3]),
        ("cuda:1", "", [1]),
        ("cuda:0", "instance_group { gpus: [2, 3] }", [0]),
    ],
)
def test_a_numbered_device_is_the_only_gpu(device, own_group, gpus):
    text = with_overrides(CONFIG + own_group, [1], Settings(device=device), gpu=True)
    assert [list(group.gpus) for group in parse_config(text).instance_group] == [gpus]


@pytest.mark.parametrize(("limit", "warm_rows"), [(0, MAX_ROWS), (1000, 1000), (10**6, MAX_ROWS)])
def test_an_instance_knows_how_many_share_its_gpu_and_its_largest_batch(limit, warm_rows):
    groups = [{"count": 2, "gpus": [0, 1, 2, 3]}, {"count": 1, "gpus": [0]}]
    config = {"instance_group": groups, "max_batch_size": limit}
    for number, sharing in (("0", 3), ("1", 2)):
        options = model_options({"model_name": "m", "model_instance_device_id": number}, config)
        assert (options.instances, options.instances_on_gpu) == (9, sharing)
        assert options.warm_rows == warm_rows
