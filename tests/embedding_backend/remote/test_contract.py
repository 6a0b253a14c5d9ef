"""The lookup's contract, its tests as they are, with the rows in a cluster and none at hand."""

import pytest

from tests.embedding_backend import test_contract as contract
from tests.support.devices import ON_GPU, open_on
from tests.support.stores import PATIENT, push, replica_of

pytestmark = pytest.mark.server

globals().update({name: test for name, test in vars(contract).items() if name.startswith("test_")})

# Device, strategy, cache and host cache.
CONFIGURATIONS = [
    ("cpu", "adaptive", 0, 0),
    ("cpu", "adaptive", "100%", 0),
    ("cpu", "adaptive", "3%", None),
    *(
        ("cpu", strategy, size, ("12%", 0)[(number + turn) % 2])
        for number, strategy in enumerate(contract.STRATEGIES)
        for turn, size in enumerate(contract.SIZES)
    ),
    ("gpu", "adaptive", "30%", "12%"),
    ("gpu", "custom", "3%", 0),
    ("gpu", "adaptive", "100%", 0),
]


@pytest.fixture(scope="module")
def replica(running_cluster, mixed, tmp_path_factory):
    push(mixed[1], running_cluster.url)
    return replica_of(mixed[1], tmp_path_factory.mktemp("contract"))


@pytest.fixture(scope="module", params=CONFIGURATIONS, ids=lambda c: "-".join(map(str, c)))
def subject(request, running_cluster, mixed, replica):
    device, strategy, size, host_cache = request.param
    options = {"eviction": strategy, "steps_per_epoch": 3, "host_cache": host_cache, **PATIENT}
    tables = open_on(device, replica, size, store=running_cluster.url, **options)
    return contract.Subject(tables, mixed[0], replica, size, 4 if device == "cpu" or ON_GPU else 1)
