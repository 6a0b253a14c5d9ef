"""Requests of several sizes to one model."""

from loadtests.gpu_check.through_triton.comparison import require_same_scores
from loadtests.gpu_check.through_triton.models import Models
from serving.client import Client
from serving.protocol.settings import MAX_ROWS, Settings

# Some sizes fill a padded batch and some do not. Each comes twice, with other values, since a CUDA
# graph that is replayed on stale buffers is right only the first time.
ROWS = (1, 7, 256, 1000, MAX_ROWS) * 2


def check_scores(models: Models, settings: Settings, name: str) -> str:
    """Raise unless the server gives the CPU's outputs, and describe the result."""
    reference = models.reference(name)
    pairs = []
    with Client(settings.address(settings.grpc_port), name, retries=0) as client:
        for seed, rows in enumerate(ROWS):
            inputs = models.request(name, rows, seed)
            served = client.infer(inputs)
            pairs += [(served[key], array) for key, array in reference.infer(inputs).items()]
    return (
        f"{len(ROWS)} requests of {min(ROWS)} to {max(ROWS):,} rows; {require_same_scores(pairs)}"
    )
