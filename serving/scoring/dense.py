"""The protocol of dense executors, which run a model's dense part on the CPU or on a GPU."""

from collections.abc import Mapping
from typing import Any, Protocol

from embedding_backend.base.arrays import Array, Floats
from serving.protocol.packed import DENSE, EMBEDDINGS

# Besides DENSE and EMBEDDINGS, the graph for shared calls has these two inputs.
SHARED_EMBEDDINGS = "shared"  # float32 [requests, width]: the shared features' pooled vectors
REQUEST_OF_ROW = "owners"  # int64 [rows]: the request that each row belongs to


class DenseExecutor(Protocol):
    """One way to run one dense graph. `executors.open_executor` chooses among them."""

    def run(self, rows: int, inputs: Mapping[str, Array], vectors: Mapping[str, Any]) -> Floats:
        """Compute a batch's scores, float32 [rows, 1] on the host, from the graph's inputs by name.

        `inputs` are arrays on the host, and `vectors` are pooled vectors where the lookup left
        them. A row that the graph refuses scores NaN.

        On the CPU the vectors are arrays too, and several threads may call at once. On a GPU they
        are torch tensors with a padded number of rows, and calls come one at a time. There the
        result may be a buffer that the stream has yet to fill; the lookup waits, and copies it.
        """


def run_on_host(executor: DenseExecutor, dense: Floats, embeddings: Floats) -> Floats:
    """Score dense values and pooled vectors that are at hand, with an executor for the CPU."""
    return executor.run(len(embeddings), {DENSE: dense}, {EMBEDDINGS: embeddings})
