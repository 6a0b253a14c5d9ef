"""Small whole graphs as named models, with ONNX Runtime on the source as their reference."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from serving.convert.named.pipeline import convert_graph, read_graph_source
from tests.support.shared_calls import sharing

ROWS, WIDTH = 50, 4


@dataclass(frozen=True)
class SmallGraph:
    """A graph in ONNX's text syntax, which may use any of the constants of `weights`."""

    text: str

    @staticmethod
    def weights():
        rng = np.random.default_rng(0)
        shapes = {"user": (ROWS, WIDTH), "item": (ROWS, WIDTH), "head": (WIDTH, 1)}
        floats = {name: rng.standard_normal(s).astype(np.float32) for name, s in shapes.items()}
        return floats | {"one": np.array([1]), "zero": np.array([0])}

    def model(self, **changed):
        header = '<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 2]>'
        model = onnx.parser.parse_model(header + self.text)
        used = {name for node in model.graph.node for name in node.input}
        for name, array in (self.weights() | changed).items():
            if name in used:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    def publish(self, repository, name, *, changed=None, shared=(), **options):
        path = repository.with_name(f"{name}.onnx")
        onnx.save(self.model(**changed or {}), path)
        spec = sharing(*shared)
        return convert_graph(
            read_graph_source(path, spec), spec, repository, name, **options
        ).folder

    def outputs(self, inputs, **changed):
        session = onnxruntime.InferenceSession(self.model(**changed).SerializeToString())
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, inputs), strict=True))


# Every tensor has a name that a packed model, or ctrserve itself, also uses.
LOOKALIKE = SmallGraph("""
g (int64[B, L] ids, int32[B] lengths, float[B, 4] dense)
  => (float[B] score, float[B, 4] embeddings, float[B, L] delta) {
  history = Gather(item, ids)
  person = Gather(user, lengths)
  pooled = ReduceSum<keepdims = 0>(history, one)
  both = Add(pooled, person)
  embeddings = Mul(both, dense)
  logit = MatMul(embeddings, head)
  score = Squeeze(logit, one)
  delta = ReduceMax<keepdims = 0, axes = [2]>(history)
}""")

# Flat ids, of which each bag's output is the running sum at its end.
FLAT = SmallGraph("""
g (int64[N] values, int64[B] ends) => (float[B, 1] total) {
  rows = Gather(item, values)
  each = MatMul(rows, head)
  axis = Squeeze(zero)
  sums = CumSum(each, axis)
  total = Gather(sums, ends)
}""")

TEXT_AND_HALVES = SmallGraph("""
g (string[B] town, float16[B, 1] price) => (float16[B, 1] click) {
  key = ai.onnx.ml.LabelEncoder<
    keys_strings = ["Zürich", "NA", "it's, [here]"], values_int64s = [1, 2, 3], default_int64 = 0
  >(town)
  rows = Gather(user, key)
  logit = MatMul(rows, head)
  wide = Cast<to = 1>(price)
  sum = Add(logit, wide)
  chance = Sigmoid(sum)
  click = Cast<to = 10>(chance)
}""")

# Sequences of pairs of strings.
WORDS = SmallGraph("""
g (string[B, L, 2] words) => (float[B, 1] total) {
  keys = ai.onnx.ml.CategoryMapper<
    cats_strings = ["Zürich", "NA", "a b"], cats_int64s = [1, 2, 3], default_int64 = 0
  >(words)
  rows = Gather(item, keys)
  pairs = ReduceSum<keepdims = 0>(rows, one)
  pooled = ReduceSum<keepdims = 0>(pairs, one)
  total = MatMul(pooled, head)
}""")

TIED = SmallGraph("""
g (int64[B] last, int64[B] person) => (float[B, 50] logits) {
  seen = Gather(item, last)
  taste = Gather(user, person)
  query = Add(seen, taste)
  keys = Transpose(item)
  logits = MatMul(query, keys)
}""")


def lookalike_rows(count):
    """One-row requests for LOOKALIKE, with histories of 1 to 4 ids."""
    rng = np.random.default_rng(1)
    return [
        {
            "ids": rng.integers(0, ROWS, (1, rng.integers(1, 5))),
            "lengths": rng.integers(0, ROWS, 1, np.int32),
            "dense": rng.random((1, WIDTH), np.float32),
        }
        for _ in range(count)
    ]


def write_lookalike_log(path, rows):
    lines = ["label,Lengths,ids,dense_1,dense_2,dense_3,dense_4"]
    for number, row in enumerate(rows):
        history = " ".join(map(str, row["ids"][0]))
        cells = [number % 2, row["lengths"][0], history, *row["dense"][0]]
        lines.append(",".join(map(str, cells)))
    path.write_text("\n".join(lines) + "\n")
    return path
