"""A stage of a named model: an index graph, the lookups of its outputs, and a dense graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from embedding_backend.bags import Bags
from embedding_backend.base.arrays import Floats, Int64s
from serving.compiler.values import FLOAT
from serving.protocol.named import Tensors
from serving.scoring.dense import PipelineExecutor
from serving.scoring.named_graphs import Runnable
from serving.scoring.named_lookups import PlannedLookup


@dataclass(frozen=True, eq=False)
class Stage:
    """The steps before and after the tables. A shared call's stages may lack either graph."""

    index: Runnable | None
    lookups: Sequence[PlannedLookup]
    dense: Runnable | None
    pipeline: PipelineExecutor | None = None  # the lookups and the dense graph at once, on a GPU

    def indices(self, inputs: Tensors) -> list[Int64s]:
        """Return the index of each lookup."""
        found = self.index.run(inputs) if self.index else {}
        return [found[lookup.index] for lookup in self.lookups]

    def bags(self, indices: Sequence[Int64s]) -> list[Bags]:
        return [lookup.bags(index) for lookup, index in zip(self.lookups, indices, strict=True)]

    def for_pipeline(
        self, rows: int, inputs: Tensors, indices: Sequence[Int64s]
    ) -> dict[str, Bags] | None:
        """Return the bags by their vectors' names, or None if the pipeline cannot take them."""
        types = {name: (array.dtype, array.shape) for name, array in inputs.items()}
        bags = {}
        for lookup, index in zip(self.lookups, indices, strict=True):
            types[lookup.vectors] = (FLOAT, lookup.shape(index))
            bags[lookup.vectors] = lookup.bags(index)
        return bags if self.pipeline and self.pipeline.takes(rows, types, bags) else None

    def outputs(
        self, inputs: Tensors, indices: Sequence[Int64s], pooled: Sequence[Floats]
    ) -> Tensors:
        """Run the dense graph, on the pooled vectors of `bags(indices)`."""
        return self.dense.run(self.dense_inputs(inputs, indices, pooled)) if self.dense else {}

    def dense_inputs(
        self, inputs: Tensors, indices: Sequence[Int64s], pooled: Sequence[Floats]
    ) -> Tensors:
        values = dict(inputs)
        for lookup, index, vectors in zip(self.lookups, indices, pooled, strict=True):
            values[lookup.vectors] = lookup.shaped(index, vectors)
        return values


@dataclass(frozen=True)
class Route:
    """The stages that score a request. `once` runs first, and `rows` may read its outputs."""

    rows: Stage
    once: Stage | None = None

    def steps(self, tiles: Sequence[Tensors]) -> list[tuple[Stage, Tensors]]:
        """Return each run of a stage, with its inputs. Every tile has the same shared ones."""
        steps = [(self.rows, tile) for tile in tiles]
        return [(self.once, tiles[0]), *steps] if self.once else steps
