"""A dense part that the user exported: checked, then wrapped in the transform and the sigmoid."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from embedding_backend.base.arrays import Array, Floats
from embedding_backend.base.errors import FormatError, InputError
from embedding_backend.store.schema import Schema
from serving.convert.graph import Builder, matrix, rename, standard_opset
from serving.convert.operators import dynamic_quantiser, ends_in_sigmoid, is_in_training_mode
from serving.protocol.packed import DENSE, EMBEDDINGS, SCORE
from serving.scoring.onnx_cpu import CPU_PROVIDER, open_session

log = logging.getLogger(__name__)

_MAX_BYTES = (1 << 31) - (1 << 20)  # protobuf's limit, less room for the wrapping
_TRANSFORM_OPSET = 9  # the first that has Where and IsNaN
_PROBE_ROWS = 7
_ROUNDING = 1e-4  # how far float rounding may move an output
# Relative differences of a probability. Another batch size may take other kernels, and so differ by
# a step of float16; other rows in a batch of the same size should change nothing.
_OTHER_SIZE, _OTHER_ROWS = 2e-3, 1e-5
_SMALLEST_DIFFERENCE = 3e-7  # ONNX Runtime's Sigmoid is no more exact than this near 0
_OUTLIER_SCALES = (0, 30, -30, 1000)


class OwnGraph:
    """A user's ONNX graph for the dense part.

    It takes `dense` [B, D], if it has any, and `embeddings` [B, E], and gives [B, 1] or [B].
    `output` says whether that is a "logit" or a "probability".
    """

    def __init__(self, model: onnx.ModelProto, name: str, output: str | None) -> None:
        self.name, self._model = name, model
        self.gives_logit = output == "logit"
        graph = model.graph
        constants = {tensor.name for tensor in graph.initializer}
        self._inputs = {value.name: value for value in graph.input if value.name not in constants}
        if self._inputs.keys() - {DENSE} != {EMBEDDINGS} or len(graph.output) != 1:
            raise InputError(
                f"{name} takes {', '.join(self._inputs) or 'nothing'} and has {len(graph.output)} "
                "output(s). A dense part takes `dense` [B, D] and `embeddings` [B, sum of widths] "
                "and has one output [B, 1]: export the model without its embedding tables"
            )
        if output is None:
            raise InputError(
                f"say what {name} returns: a --spec file needs a [dense] section with "
                'output = "logit" or output = "probability"'
            )
        dense = self._columns(DENSE) if DENSE in self._inputs else 0
        if dense is None:
            raise InputError(f"{name}: `dense` needs a fixed number of columns")
        self.dense_features = dense
        if model.ByteSize() > _MAX_BYTES:
            raise InputError(f"{name} is over 2 GB; export it without its embedding tables")
        try:
            self._session = open_session(model.SerializeToString(), 1, [CPU_PROVIDER])
        except FormatError as error:
            raise InputError(f"{name}: {error}") from error
        if self.gives_logit and ends_in_sigmoid(model):
            raise InputError(
                f'{name} ends in a sigmoid or a softmax, so its output is "probability", not '
                '"logit"'
            )
        if operator := dynamic_quantiser(model):
            raise InputError(
                f"{name} uses dynamic quantisation ({operator}), which takes its scale from the "
                "whole batch, so a row's score would depend on other requests. Convert the float "
                "graph, with --dense-dtype int8 --calibrate LOG for speed, or use quantize_static"
            )

    def check_against(self, schema: Schema) -> None:
        """Refuse features that do not fit, and a graph in which rows affect each other."""
        if (takes := self._columns(EMBEDDINGS)) not in (None, schema.width):
            raise InputError(
                f"{self.name} takes {takes} embedding values a row, but the {len(schema.features)} "
                f"feature(s) give {schema.width}. List the model's features in a --spec file; the "
                f"tables are {schema.listing}"
            )
        rng = np.random.default_rng(0)
        dense = rng.random((_PROBE_ROWS, self.dense_features), np.float32)
        embeddings = rng.random((_PROBE_ROWS, schema.width), np.float32) - np.float32(0.5)
        self._require_independent_rows(dense, embeddings)
        if self.gives_logit:
            self._warn_of_probabilities(dense, embeddings)

    def _require_independent_rows(self, dense: Floats, embeddings: Floats) -> None:
        """Score rows alone, together, and beside outlying rows, and refuse any difference."""
        together = self._run(dense, embeddings)
        if not self._agree(together, self._run(dense, embeddings), _OTHER_ROWS):
            raise InputError(
                f"{self.name} gives the same rows different scores on each run; export the model "
                "in evaluation mode, with no dropout or other random operator"
            )
        alone = [self._run(dense[[row]], embeddings[[row]]) for row in range(_PROBE_ROWS)]
        outputs = self._beside_outliers(dense, embeddings)
        if not self._agree(together, np.concatenate(alone), _OTHER_SIZE) or not all(
            self._agree(together[kept], output[kept], _OTHER_ROWS) for kept, output in outputs
        ):
            cause = "it has a mean, maximum, softmax or other operator across the batch's rows"
            if is_in_training_mode(self._model):
                cause = "it normalises by the batch, so export the model in evaluation mode"
            raise InputError(
                f"{self.name} scores a row differently alone and in a batch, and the server joins "
                f"requests into batches: {cause}"
            )

    def _beside_outliers(self, dense: Floats, embeddings: Floats) -> Iterator[tuple[Array, Array]]:
        """Scale every other row of one input. Yield a mask of the rest, and all rows' outputs."""
        for name, scale, parity in itertools.product(self._inputs, _OUTLIER_SCALES, (0, 1)):
            kept = np.arange(_PROBE_ROWS) % 2 == parity
            given = {DENSE: dense.copy(), EMBEDDINGS: embeddings.copy()}
            given[name][~kept] *= scale
            try:
                output = self._raw_output(given[DENSE], given[EMBEDDINGS])
            except InputError:  # A graph may refuse such rows, as an index out of range.
                continue
            yield kept, output

    def _agree(self, one: Array, other: Array, relative: float) -> bool:
        """Tell whether two outputs give the same probabilities, however small those are."""
        one, other = one.astype(np.float64), other.astype(np.float64)
        allowed = _ROUNDING * (1 + np.abs(one))
        if self.gives_logit:  # A difference of logits is a relative one of small probabilities.
            allowed = np.minimum(allowed, relative * (1 + np.abs(one)))
        else:
            allowed = np.minimum(allowed, relative * np.abs(one) + _SMALLEST_DIFFERENCE)
        return bool((np.abs(one - other) <= allowed).all())

    def _warn_of_probabilities(self, dense: Floats, embeddings: Floats) -> None:
        """Warn of a "logit" that looks like a sigmoid written with other operators."""
        outputs = [output for _, output in self._beside_outliers(dense, embeddings)]
        if outputs and np.min(outputs) >= 0 and np.max(outputs) <= 1:
            log.warning(
                "warning: %s gives values from 0 to 1 even for extreme rows. If they are "
                'probabilities, say output = "probability": a "logit" gets a sigmoid.',
                self.name,
            )

    def scores(self, dense: Floats, embeddings: Floats) -> Array:
        """Compute probabilities [B, 1] from transformed dense values, with the graph as given."""
        output = self._run(dense, embeddings).astype(np.float64)
        return np.exp(-np.logaddexp(0, -output)) if self.gives_logit else output

    def wrapped(self, transform: str) -> onnx.ModelProto:
        """Return the graph as the engine calls it: raw dense values in, and `score` out."""
        opset = standard_opset(self._model)
        if transform != "none" and opset < _TRANSFORM_OPSET:
            raise InputError(
                f"{self.name} has opset {opset}, but the transform {transform} needs opset "
                f"{_TRANSFORM_OPSET} or later. Export it again with a later opset, or raise that "
                "with onnx.version_converter"
            )
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph = model.graph
        added = Builder()
        rename(graph, SCORE, "ctrserve_own_score")
        dense = added.transform(DENSE, transform)
        if not self.dense_features:  # the engine sends no `dense`, so make an empty one
            dense = added.op("Gather", EMBEDDINGS, np.empty(0, np.int64), axis=1)
        rename(graph, DENSE, dense)
        added.nodes.extend(graph.node)
        own = added.op("Cast", graph.output[0].name, to=TensorProto.FLOAT)
        own = added.op("Reshape", own, np.array([-1, 1]))
        if self.gives_logit:
            added.probability(own)
        else:
            added.op("Identity", own, output=SCORE)
        inputs = [self._inputs[EMBEDDINGS]]
        if self.dense_features:
            inputs.insert(0, matrix(DENSE, self.dense_features))
        whole = onnx.helper.make_graph(
            added.nodes,
            "dense",
            inputs,
            [matrix(SCORE, 1)],
            [*graph.initializer, *added.constants],
            sparse_initializer=graph.sparse_initializer,
        )
        graph.CopyFrom(whole)
        model.ir_version = max(model.ir_version, 4)  # before 4, constants had to be inputs too
        return model

    def _columns(self, name: str) -> int | None:
        """Check an input's type and shape, and return its width, or None if that is dynamic."""
        tensor = self._inputs[name].type.tensor_type
        dims = tensor.shape.dim
        if tensor.elem_type != TensorProto.FLOAT or len(dims) != 2:
            raise InputError(f"{self.name}: `{name}` must be a float32 matrix, [B, columns]")
        if dims[0].dim_value > 0:
            raise InputError(
                f"{self.name}: `{name}` has a fixed batch of {dims[0].dim_value}; export with a "
                "dynamic first dimension (dynamic_axes or dynamic_shapes in torch.onnx.export)"
            )
        return dims[1].dim_value if dims[1].HasField("dim_value") else None

    def _raw_output(self, dense: Floats, embeddings: Floats) -> Array:
        given = {DENSE: dense, EMBEDDINGS: embeddings}
        rows = len(embeddings)
        try:
            output = np.asarray(self._session.run(None, {n: given[n] for n in self._inputs})[0])
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise InputError(
                f"{self.name} fails on {rows} row(s) of {embeddings.shape[1]} embedding values: "
                + " ".join(str(error).split())
            ) from error
        if output.shape not in ((rows,), (rows, 1)) or output.dtype.kind != "f":
            raise InputError(
                f"{self.name} gives {output.dtype} {list(output.shape)} for {rows} rows; a dense "
                "part gives one floating-point number a row"
            )
        return output.reshape(rows, 1)

    def _run(self, dense: Floats, embeddings: Floats) -> Array:
        """Return the graph's output [B, 1], and refuse values that `output` cannot mean."""
        output = self._raw_output(dense, embeddings)
        if not np.isfinite(output).all():
            raise InputError(f"{self.name} gives NaN or an infinity; check its weights")
        if not self.gives_logit and not (
            output.min() >= -_ROUNDING and output.max() <= 1 + _ROUNDING
        ):
            raise InputError(
                f"{self.name} gives values from {output.min():.3g} to {output.max():.3g}, so its "
                'output is not a "probability"; is it a "logit"?'
            )
        return output


def read_graph(path: Path, output: str | None) -> OwnGraph:
    """Load and check the file that --dense names."""
    if not path.is_file():
        raise InputError(f"--dense {path} is not a file")
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # protobuf, the checker and external data each have their own
        raise InputError(f"{path} is truncated, or not an ONNX model: {error}") from error
    return OwnGraph(model, path.name, output)
