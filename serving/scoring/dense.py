"""The protocol of dense executors, which run a model's dense part on the CPU or on a GPU."""

import re
from collections.abc import Mapping
from typing import Any, Protocol

from embedding_backend.bags import Bags
from embedding_backend.base.arrays import Array, Floats, TensorType
from embedding_backend.base.errors import Error, InputError
from embedding_backend.tables import BatchResult
from serving.protocol.packed import DENSE, EMBEDDINGS
from serving.repository.layout import ModelInfo

# Besides DENSE and EMBEDDINGS, the graph for shared calls has these two inputs.
SHARED_EMBEDDINGS = "shared"  # float32 [requests, width]: the shared features' pooled vectors
REQUEST_OF_ROW = "owners"  # int64 [rows]: the request that each row belongs to

# As torch, CUDA's libraries and ONNX Runtime word it. Their errors have no type for it in common.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|ALLOC(ATION)?_FAILED|failed to allocate|bad_alloc|is smaller than requested",
    re.IGNORECASE,
)


class GraphError(InputError):
    """The dense graph fails on a batch's values, as it does on an index that is out of range."""

    def __init__(self, cause: str, row: int | None = None) -> None:
        subject = "the request" if row is None else f"row {row}"
        super().__init__(f"dense: {subject} has no score, because the model fails on it: {cause}")


class DenseExecutor(Protocol):
    """One way to run one dense graph. `executors.open_executor` chooses among them."""

    def run(self, rows: int, inputs: Mapping[str, Array], vectors: Mapping[str, Any]) -> Floats:
        """Compute a batch's scores, float32 [rows, 1] on the host, from the graph's inputs by name.

        `inputs` are arrays on the host, and `vectors` are pooled vectors where the lookup left
        them. If the graph fails on their values, this raises `GraphError`.

        On the CPU the vectors are arrays too, and several threads may call at once. On a GPU they
        are torch tensors with a padded number of rows, and calls come one at a time. There the
        result may be a buffer that the stream has yet to fill; the lookup waits, and copies it.
        """


class PipelineExecutor:
    """An executor that also runs its graph's lookups, so that a GPU gets a whole batch at once."""

    def takes(self, rows: int, types: Mapping[str, TensorType], bags: Mapping[str, Bags]) -> bool:
        """Say whether it was compiled for inputs of these types, vectors included, and these bags.

        This is for one request to a named model. A packed model's checked requests always fit.
        """
        raise NotImplementedError

    def run(
        self,
        rows: int,
        inputs: Mapping[str, Array],
        bags: Mapping[str, Bags],
        *,
        dry_run: bool = False,
        default_lost_rows: bool = False,
    ) -> BatchResult[dict[str, Array]]:
        """Compute the graph's outputs, with the options of `Tables.run`. It never fails on values.

        `bags` has the ids of each input of vectors.
        """
        raise NotImplementedError


Executor = DenseExecutor | PipelineExecutor


def per_request_inputs(info: ModelInfo) -> list[str]:
    """Name the inputs of the graph for shared calls that have a row for each request."""
    names = [DENSE] if info.shared_dense else []
    if info.shared_features:
        names.append(SHARED_EMBEDDINGS)
    return names


def is_out_of_memory(error: Exception) -> bool:
    """Whether a library could not allocate memory, on the host or on a GPU."""
    if isinstance(error, Error):  # Our own errors may quote a caller's text, or a library's.
        return False
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


def run_on_host(executor: DenseExecutor, dense: Floats, embeddings: Floats) -> Floats:
    """Score dense values and pooled vectors that are at hand, with an executor for the CPU."""
    return executor.run(len(embeddings), {DENSE: dense}, {EMBEDDINGS: embeddings})
