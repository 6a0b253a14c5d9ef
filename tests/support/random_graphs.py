"""Random graphs, which between them have every operator that the compiler knows."""

import math
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from serving.convert.graph import Builder

SIZES = (1, 2, 3, 5, 8, 9, 16, 17, 31, 40)
WIDE = (
    1,
    7,
    63,
    64,
    65,
    129,
    150,
    300,
)  # around the sizes of panels, and of lists of inputs
EQUATIONS = (
    "bij,jk->bki",
    "bij,lik->bkjl",
    "bij,kji->bk",
    "bij,ijk->bik",
    "bij,bij->bj",
    "j,bij->bi",
)
MOST_VALUES = 6000
AWKWARD = (np.nan, np.inf, -np.inf, 0.0, 1e-42)
EXTREME_IDS = (0, -1, 2**31, 2**63 - 1, -(2**63), 2**53 + 1)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple  # without the batch's axis

    @property
    def size(self):
        return math.prod(self.shape)


def integers(*values):
    return np.array(values, np.int64)


class RandomGraph:
    """Each `add_*` method extends a float tensor. Every result is also an output, at random."""

    def __init__(self, seed, steps=10):
        self.rng, self.builder = np.random.default_rng(seed), Builder("t")
        self.op = self.builder.op
        self.x = Tensor("x", self.random_shape())
        self.ids = Tensor("ids", (self.pick(SIZES),))
        tensors, self.outputs = [self.x], []
        methods = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        while len(tensors) <= steps:
            source = tensors[-1] if self.rng.random() < 0.6 else self.pick(tensors)
            if source.size <= MOST_VALUES and (result := self.pick(methods)(source)):
                tensors.append(result)
                if self.rng.random() < 0.5 or len(tensors) > steps:
                    self.outputs.append(result.name)

    def inputs(self, rows, awkward):
        x = self.normal(rows, *self.x.shape)
        ids = self.rng.integers(-50, 1000, (rows, *self.ids.shape))
        if awkward:
            for _ in range(1 + rows // 3):
                x.flat[self.rng.integers(x.size)] = self.pick(AWKWARD)
                ids.flat[self.rng.integers(ids.size)] = self.pick(EXTREME_IDS)
        return {"x": x, "ids": ids}

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def random_shape(self):
        return tuple(self.pick(SIZES) for _ in range(self.rng.integers(1, 3)))

    def normal(self, *shape):
        return np.asarray(self.rng.normal(size=shape), np.float32)

    def constant_for(self, t):
        """Return a constant that broadcasts to a tensor."""
        shape = [self.pick((1, size)) for size in (1, *t.shape)]
        return self.normal(*shape[self.rng.integers(len(shape) + 1) :])

    def axis(self, t):
        """Return one of a row's axes, and how a node may write it."""
        axis = int(self.rng.integers(len(t.shape)))
        return axis, self.pick((axis + 1, axis - len(t.shape)))

    def rows(self, t):
        count = self.op("Gather", self.op("Shape", t.name), np.array(0))
        return self.op("Unsqueeze", count, integers(0))

    def resized(self, t, axis, size, name):
        return Tensor(name, (*t.shape[:axis], size, *t.shape[axis + 1 :]))

    def flat(self, t):
        return Tensor(self.op("Flatten", t.name), (t.size,))

    def add_function(self, t):
        kind = self.pick("Neg Abs Relu Sigmoid Tanh LeakyRelu Identity Dropout".split())  # noqa: SIM905
        return Tensor(self.op(kind, t.name), t.shape)

    def add_steep_function(self, _):
        kind = self.pick(("Exp", "Log", "Sqrt", "Reciprocal", "Floor", "Ceil"))
        self.outputs.append(self.op(kind, "x"))  # It would magnify the rounding of later nodes.

    def add_with_constant(self, t):
        kind, operands = (
            self.pick(("Add", "Sub", "Mul", "Max", "Min")),
            [t.name, self.constant_for(t)],
        )
        return Tensor(self.op(kind, *operands[:: self.pick((1, -1))]), t.shape)

    def add_folded_constant(self, t):
        value, name = numpy_helper.from_array(self.normal()), f"folded_{len(self.builder.nodes)}"
        divisor = self.op("Exp", self.op("Constant", output=name, value=value))
        return Tensor(self.op("Div", t.name, divisor), t.shape)

    def add_with_a_part(self, t):
        _, axis = self.axis(t)
        part = self.op("Tanh", self.op("Gather", t.name, integers(-1), axis=axis))
        kind = self.pick(("Add", "Sub", "Mul", "Max", "Sum", "Div", "PRelu"))
        other = self.op("Add", part, np.array(2, np.float32))
        return Tensor(self.op(kind, t.name, other), t.shape)

    def add_power(self, t):
        exponent = np.array(self.rng.integers(1, 4), np.float32)
        return Tensor(self.op("Pow", self.op("Tanh", t.name), exponent), t.shape)

    def add_clip(self, t):
        return Tensor(
            self.op("Clip", t.name, *np.sort(self.normal(2))[:, None].reshape(2, 1)), t.shape
        )

    def add_linear(self, t):
        columns = self.pick(WIDE)
        weight = self.normal(t.shape[-1], columns) / np.float32(math.sqrt(t.shape[-1]))
        if len(t.shape) > 1 or self.rng.random() < 0.2:
            name = self.op("MatMul", t.name, weight)
        elif self.rng.random() < 0.5:
            name = self.op("Gemm", t.name, weight.T, self.normal(columns) - 1, transB=1)
        else:
            name = self.op("Gemm", t.name, weight)
        if self.rng.random() < 0.2:
            self.outputs.append(name)  # A ReLU after it must then leave it as it is.
        return self.resized(t, len(t.shape) - 1, columns, self.op(self.pick(("Relu", "Neg")), name))

    def add_two_layers(self, t):
        first = self.add_linear(self.flat(t))
        return self.add_linear(first)

    def add_linear_on_merged_rows(self, t):
        merged = Tensor(self.op("Reshape", t.name, integers(-1, t.shape[-1])), t.shape[-1:])
        result = self.add_linear(merged)
        shape = (*t.shape[:-1], *result.shape)
        return Tensor(self.op("Reshape", result.name, integers(-1, *shape)), shape)

    def add_constant_on_the_left(self, t):
        if len(t.shape) > 1:
            weight = self.normal(self.pick(SIZES), t.shape[-2]) / np.float32(t.shape[-2])
            return self.resized(t, len(t.shape) - 2, len(weight), self.op("MatMul", weight, t.name))
        return None

    def add_products(self, t):
        if len(t.shape) != 2 or max(t.shape) > 70:
            return None
        other = self.op("Transpose", self.op("Tanh", t.name), perm=[0, 2, 1])
        if self.rng.random() < 0.5:
            return Tensor(self.op("MatMul", other, t.name), (t.shape[1],) * 2)
        return Tensor(self.op("MatMul", t.name, other), (t.shape[0],) * 2)

    def add_chosen_products(self, t):
        if len(t.shape) != 2 or t.shape[0] > 70:
            return None
        count, width = t.shape
        picks = self.rng.integers(count * count, size=self.pick(SIZES))
        return Tensor(
            self.builder.products(t.name, t.name, width, count, count, picks), picks.shape
        )

    def add_products_as_torch_picks_them(self, t):
        """`t[:, first, second]` moves the batch to the last axis, and back."""
        if len(t.shape) != 2:
            return None
        picks = self.rng.integers(t.size, size=self.pick(SIZES))
        flat = self.op("Flatten", self.op("Transpose", t.name, perm=[1, 2, 0]), axis=2)
        picked = self.op("Reshape", self.op("Gather", flat, picks[None]), integers(len(picks), -1))
        return Tensor(self.op("Transpose", picked), picks.shape)

    def add_einsum(self, t):
        if len(t.shape) != 2 or max(t.shape) > 70:
            return None
        sizes = dict(zip("ijkl", (*t.shape, self.pick(SIZES), 2), strict=True))
        equation = self.pick(EQUATIONS)
        *terms, result = equation.replace("->", ",").split(",")
        operands = [
            t.name if "b" in term else self.normal(*map(sizes.get, term)) / np.float32(t.size)
            for term in terms
        ]
        if equation == "bij,bij->bj":
            operands[1] = self.op("Tanh", t.name)
        return Tensor(
            self.op("Einsum", *operands, equation=equation), tuple(map(sizes.get, result[1:]))
        )

    def add_branch_on_a_size(self, t):
        size = self.op("Gather", self.op("Shape", t.name), integers(1))
        branches = {}
        for key, kind in (("then_branch", "Relu"), ("else_branch", "Neg")):
            name = f"{key}_{len(self.builder.nodes)}"
            output = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
            branches[key] = helper.make_graph(
                [helper.make_node(kind, [t.name], [name])], name, [], [output]
            )
        condition = self.op("Greater", size, integers(8))
        return Tensor(self.op("If", condition, **branches), t.shape)

    def add_reduction(self, t):
        axes = dict(self.axis(t) for _ in range(2))
        keep = self.pick((0, 1)) if len(axes) < len(t.shape) else 1
        shape = [1 if n in axes else s for n, s in enumerate(t.shape) if keep or n not in axes]
        kind, written = self.pick(("ReduceSum", "ReduceMean", "ReduceL2")), list(axes.values())
        if kind == "ReduceSum":
            return Tensor(self.op(kind, t.name, integers(*written), keepdims=keep), tuple(shape))
        return Tensor(self.op(kind, t.name, axes=written, keepdims=keep), tuple(shape))

    def add_softmax(self, t):
        return Tensor(self.op("Softmax", t.name, axis=self.axis(t)[1]), t.shape)

    def add_batch_normalisation(self, t):
        scale, bias, mean, spread = self.normal(4, t.shape[0])
        name = self.op("BatchNormalization", t.name, scale, bias, mean, np.abs(spread) + 1)
        return Tensor(name, t.shape)

    def add_layer_normalisation(self, t):
        name = self.op("LayerNormalization", t.name, *self.normal(2, t.shape[-1]), epsilon=1.0)
        return Tensor(name, t.shape)

    def add_reshape(self, t):
        first = self.pick([size for size in range(1, 41) if t.size % size == 0])
        shape = (first, t.size // first)
        sizes = self.pick(
            (
                integers(-1, *shape),
                integers(0, first, -1),
                self.op("Concat", self.rows(t), integers(-1, shape[1]), axis=0),
            )
        )
        return Tensor(self.op("Reshape", t.name, sizes), shape)

    def add_transpose(self, t):
        order = self.rng.permutation(len(t.shape))
        name = self.op("Transpose", t.name, perm=[0, *(order + 1).tolist()])
        return Tensor(name, tuple(t.shape[axis] for axis in order))

    def add_slice(self, t):
        axis, written = self.axis(t)
        size, step = t.shape[axis], self.pick((1, 1, 2, 3))
        start, end = self.rng.integers(-size, size), self.pick((size - 1, -1, 2**63 - 1))
        if length := len(range(size)[start:end:step]):
            name = self.op("Slice", t.name, *(integers(n) for n in (start, end, written, step)))
            return self.resized(t, axis, length, name)
        return None

    def add_split(self, t):
        axis, written = self.axis(t)
        cut = int(self.rng.integers(t.shape[axis]))
        name = self.op("Split", t.name, integers(cut, t.shape[axis] - cut), axis=written)
        self.builder.nodes[-1].output.insert(0, f"{name}_unused")
        return self.resized(t, axis, t.shape[axis] - cut, name)

    def add_gather(self, t):
        axis, written = self.axis(t)
        picks = self.rng.integers(-t.shape[axis], t.shape[axis], self.pick(SIZES))
        return self.resized(t, axis, len(picks), self.op("Gather", t.name, picks, axis=written))

    def add_concat(self, t):
        sizes = self.op("Concat", self.rows(t), integers(3), axis=0)
        value = helper.make_tensor("", TensorProto.FLOAT, [1], [0.5])
        parts = [
            self.flat(t).name,
            self.op("ConstantOfShape", sizes, value=value),
            self.flat(self.x).name,
        ]
        return Tensor(self.op("Concat", *parts, axis=1), (t.size + 3 + self.x.size,))

    def add_repeat(self, t):
        if len(t.shape) > 2:
            return None
        lone, times = self.op("Unsqueeze", t.name, integers(1)), self.pick((1, 2, 5))
        if self.rng.random() < 0.5:
            name = self.op("Tile", lone, integers(1, times, *[1] * len(t.shape)))
        else:  # as torch writes `expand`, in which -1 keeps a size
            sizes = self.op("Concat", self.rows(t), integers(times, *[-1] * len(t.shape)), axis=0)
            sizes = self.op("Where", self.op("Equal", sizes, np.array(-1)), np.array(1), sizes)
            name = self.op("Expand", lone, sizes)
        if times == 1:
            return Tensor(self.op("Squeeze", name, integers(1)), t.shape)
        return Tensor(name, (times, *t.shape))

    def add_choice(self, _):
        kind = self.pick(("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"))
        compared = self.op(
            kind, "x", self.pick((np.zeros((), np.float32), self.constant_for(self.x)))
        )
        present = self.op("Not", self.op("IsNaN", "x"))
        condition = self.op(self.pick(("And", "Or")), compared, present)
        self.outputs.append(condition)
        return Tensor(self.op("Where", condition, "x", self.constant_for(self.x)), self.x.shape)

    def add_index_arithmetic(self, _):
        to, dtype = self.pick(((TensorProto.INT64, np.int64), (TensorProto.INT32, np.int32)))
        ids = self.op("Cast", "ids", to=to)
        for _ in range(3):
            limits = ("Max", "Min") if dtype == np.int32 else ()
            kind = self.pick(("Add", "Sub", "Mul", "Div", "Mod", *limits))
            constant = self.rng.integers(1, 2**30, self.pick(((), self.ids.shape)), dtype)
            ids = self.op(self.pick(("Identity", "Neg", "Abs")), self.op(kind, ids, constant))
        mask = self.op("Cast", self.op("Greater", ids, np.zeros((), dtype)), to=to)
        self.outputs += [ids, self.op("ReduceSum", mask, integers(1))]
        return Tensor(self.op("Cast", mask, to=TensorProto.FLOAT), self.ids.shape)

    def add_casts(self, _):
        types = (
            TensorProto.FLOAT,
            TensorProto.DOUBLE,
            TensorProto.INT64,
            TensorProto.INT32,
            TensorProto.BOOL,
        )
        name = self.pick(("ids", self.op("Mul", "x", np.array(100, np.float32))))
        if self.rng.random() < 0.3:
            name = self.op("Cast", name, to=self.pick((TensorProto.DOUBLE, TensorProto.BOOL)))
            types = types[:-2]
        self.outputs.append(self.op("Cast", name, to=self.pick(types)))
