"""Small models of each architecture that take shared calls."""

from dataclasses import replace

from loadtests.fixtures.models import random_weights
from serving.convert.graph import build_graph
from serving.convert.own_graph import OwnGraph
from serving.convert.pipeline import convert
from tests.support.dlrm import FEATURES, Dlrm

# The features that a model shares, and whether it shares its dense values.
SHARES = [
    (("user", "history"), True),
    (("history",), False),
    (("user", "item", "tags"), False),
    ((), True),
]


def model(kind, features, dense):
    dlrm = Dlrm(transform="log1p", cross_rank=4 * (kind == "cross"))
    if kind in ("cat", "dot_itself"):
        inputs = {"cat": 40, "dot_itself": 23}[kind]
        top = random_weights((inputs, 24, 1), 1, (1,)).bottom
        dlrm.weights = replace(dlrm.weights, top=top, interaction=kind)
    dlrm.spec = replace(dlrm.spec, shared_features=features, shared_dense=dense)
    return dlrm


def publish(dlrm, kind, repository):
    source = dlrm.source()
    if kind == "own graph":
        graph = build_graph(dlrm.weights, len(FEATURES), "none")
        for value in (*graph.graph.node, *graph.graph.initializer):  # as a user's would be named
            value.name = value.name.replace("ctrserve", "own")
            for names in (getattr(value, "input", []), getattr(value, "output", [])):
                names[:] = [name.replace("ctrserve", "own") for name in names]
        source = source.with_graph(OwnGraph(graph, "own.onnx", "probability"))
    return convert(source, dlrm.spec, repository, "model").folder
