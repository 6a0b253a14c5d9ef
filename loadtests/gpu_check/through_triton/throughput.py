"""The rate at which the DLRM scores full batches that are in the client's shared memory."""

from dataclasses import dataclass

import grpc
import numpy as np

from loadtests.bench.triton_load import ClosedLoopClient, shared_region
from loadtests.gpu_check.through_triton.comparison import require_same_scores
from loadtests.gpu_check.through_triton.models import DLRM, Models
from serving.protocol.packed import SCORE
from serving.protocol.settings import MAX_ROWS, Settings

CLIENTS = (1, 4)


@dataclass(frozen=True)
class Load:
    """How many distinct requests are sent in turn, and for how long by each number of clients."""

    requests: int = 64  # A few would fit in the cache, and flatter it.
    seconds: float = 3.0


def measure_throughput(models: Models, settings: Settings, load: Load) -> str:
    """Describe the rates, or raise if the scores that were left in the memory are not the CPU's."""
    requests = models.dlrm.requests(load.requests, MAX_ROWS)
    with (
        grpc.insecure_channel(settings.address(settings.grpc_port)) as channel,
        shared_region(channel, settings.admin_key, requests) as region,
    ):
        client = ClosedLoopClient(channel, DLRM, requests, encode=region.encode)
        for _ in requests:  # This warms the cache.
            client.send()
        bursts = {clients: client.burst(clients, load.seconds) for clients in CLIENTS}
        served = region.scores()
    reference = models.reference(DLRM)
    expected = [reference.infer(request)[SCORE] for request in requests]
    closeness = require_same_scores(zip(served, expected, strict=True))
    rates = [
        f"{clients} in flight: {MAX_ROWS / burst.seconds_per_request:,.0f} rows/s, "
        f"p50 {np.median(burst.latencies) * 1e3:.2f} ms"
        for clients, burst in bursts.items()
    ]
    return "; ".join([f"{load.requests} requests of {MAX_ROWS:,} rows in turn", *rates, closeness])
