"""Random state dicts under upstream's names, and their scores worked out from those names alone."""

import itertools
import os

import numpy as np
import torch

TABLE = "sparse_arch.embedding_bag_collection.embedding_bags.{}.weight"
SIZES = {"user": 30, "item": 50, "country": 5}
DENSE, WIDTH = 3, 4


def _random(generator, *shape):
    return torch.randn(*shape, generator=generator) * 0.6


def _layers(generator, names, sizes):
    state = {}
    for name, (inputs, outputs) in zip(names, itertools.pairwise(sizes), strict=True):
        state[f"{name}.weight"] = _random(generator, outputs, inputs)
        state[f"{name}.bias"] = _random(generator, outputs)
    return state


def _apply(state, name, x):
    return x @ state[f"{name}.weight"].double().numpy().T + state[f"{name}.bias"].double().numpy()


BOTTOM = [f"dense_arch.model._mlp.{n}._linear" for n in range(2)]
TOP = ["over_arch.model.0._mlp.0._linear", "over_arch.model.1"]
FB_BOTTOM, FB_TOP = ["bot_l.0", "bot_l.2"], ["top_l.0", "top_l.2"]


def torchrec_state(seed=0, features=3, cross=0, dense=DENSE):
    generator = torch.Generator().manual_seed(seed)
    state = {TABLE.format(name): _random(generator, rows, WIDTH) for name, rows in SIZES.items()}
    state |= _layers(generator, BOTTOM, (dense, 8, WIDTH))
    joined = WIDTH * (features + 1) if cross else WIDTH + features * (features + 1) // 2
    for n in range(cross):
        for part, shape in {"V_kernels": (2, joined), "W_kernels": (joined, 2)}.items():
            state[f"inter_arch.crossnet.{part}.{n}"] = _random(generator, *shape) / 2
        state[f"inter_arch.crossnet.bias.{n}"] = _random(generator, joined)
    return state | _layers(generator, TOP, (joined, 6, 1))


def _scores(state, bottom, top, dense, interact):
    for name in bottom:
        dense = np.maximum(_apply(state, name, dense), 0)
    hidden = np.maximum(_apply(state, top[0], interact(dense)), 0)
    return 1 / (1 + np.exp(-_apply(state, top[1], hidden)))


def _products(vectors, pairs):
    return np.column_stack([vectors[0], *((vectors[i] * vectors[j]).sum(1) for i, j in pairs)])


def torchrec_scores(state, dense, pooled):
    def interact(bottom):
        vectors = [bottom, *pooled]
        if "inter_arch.crossnet.bias.0" not in state:
            return _products(vectors, itertools.combinations(range(len(vectors)), 2))
        x = first = np.hstack(vectors)
        for n in range(sum("crossnet.bias" in key for key in state)):
            parts = ("V_kernels", "W_kernels", "bias")
            v, w, b = (state[f"inter_arch.crossnet.{part}.{n}"].numpy() for part in parts)
            x = first * (x @ v.T @ w.T + b) + x
        return x

    return _scores(state, BOTTOM, TOP, dense, interact)


def assert_same_model(source, state):
    """Check that a source has a TorchRec state dict's tables, in their order, and its layers."""
    assert source.ordered
    assert [item.table.name for item in source.tables] == list(SIZES)
    for item in source.tables:
        rows = np.concatenate([chunk.rows for chunk in item.chunks])
        np.testing.assert_array_equal(rows, state[TABLE.format(item.table.name)])
    for name, layer in zip(BOTTOM + TOP, source.weights.bottom + source.weights.top, strict=True):
        np.testing.assert_array_equal(layer.weight, state[f"{name}.weight"])
        np.testing.assert_array_equal(layer.bias, state[f"{name}.bias"])


def facebook_state(inputs, width=WIDTH):
    generator = torch.Generator().manual_seed(1)
    sizes = enumerate(SIZES.values())
    state = {f"emb_l.{n}.weight": _random(generator, rows, width) for n, rows in sizes}
    state |= _layers(generator, FB_BOTTOM, (DENSE, 8, width))
    return state | _layers(generator, FB_TOP, (inputs, 6, 1))


def facebook_scores(state, dense, pooled, interaction):
    def interact(bottom):
        vectors = [bottom, *pooled]
        diagonal = 1 if interaction == "dot_itself" else 0
        pairs = [(i, j) for i in range(len(vectors)) for j in range(i + diagonal)]
        return np.hstack(vectors) if interaction == "cat" else _products(vectors, pairs)

    return _scores(state, FB_BOTTOM, FB_TOP, dense, interact)


def request(state, key=lambda _, name: TABLE.format(name), rows=20):
    """Return dense values, one id per table, and those ids' rows."""
    rng = np.random.default_rng(0)
    ids = rng.integers(list(SIZES.values()), size=(rows, len(SIZES)))
    tables = [state[key(n, name)].double().numpy() for n, name in enumerate(SIZES)]
    pooled = [table[column] for table, column in zip(tables, ids.T, strict=True)]
    return rng.random((rows, DENSE), np.float32), ids, pooled


def saved(folder, state, name="model.pt", **options):
    torch.save(state, folder / name, **options)
    return folder / name


def snapshot(folder):
    """Return each path under a folder with its bytes, or with False if it is not a file."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class Payload:
    """An object that makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)
