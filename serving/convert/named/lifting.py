"""Taking vocabularies out of a graph, which then takes ids where it took strings.

That is exact for an input whose strings are only moved about, and then all mapped by the same
vocabulary. What a mapper gives is found by running it, so its operator's version does not matter.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from embedding_backend.strings.tokens import Tokens
from serving.convert.named.graph import EditedGraph, value_type
from serving.convert.named.sessions import open_graph
from serving.convert.named.vocabulary_file import SourceVocabulary
from serving.scoring.onnx_edits import is_op, nested_graphs, reads

_MAPPERS = ("CategoryMapper", "LabelEncoder")
_KEYS = ("cats_strings", "keys_strings", "classes_strings", "keys_tensor")  # attributes
# These move the values of their first input, or for Concat of all, whatever their type is.
_MOVES = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Slice", "Split", "Gather", "Concat"),
)


@dataclass(frozen=True)
class Lifted:
    """A graph with fewer vocabularies, and what became of them."""

    graph: EditedGraph
    vocabularies: dict[str, tuple[SourceVocabulary, int]]  # by input, with the id of other tokens
    left: list[str]  # a sentence for each vocabulary that stays in the graph


@dataclass(frozen=True)
class _Mapping:
    ids: dict[str, int]
    default: int


def lift_vocabularies(source: EditedGraph) -> Lifted:
    if not any(_keys(node) for node in _all_nodes(source)):
        return Lifted(source, {}, [])
    graph = source.copy()
    graph.prune()
    masked = _fold_masks(graph)
    origins, mappers, obstacles = _follow_text(graph)
    mappings = {n.output[0]: _mapping(graph, n, masked.get(n.output[0], {})) for n in mappers}
    by_input: dict[str, tuple[_Mapping, str]] = {}
    for node in mappers:
        for name in origins[node.input[0]]:
            if (mapping := mappings[node.output[0]]) is None:
                obstacles.setdefault(name, f"its {node.op_type} does not map text to int64")
            elif by_input.setdefault(name, (mapping, node.op_type))[0] != mapping:
                obstacles.setdefault(name, "it goes through several vocabularies")
    _spread_obstacles(origins, obstacles)
    lifted = {name: found for name, found in by_input.items() if name not in obstacles}
    # The edits are made on the source again, where the masks of the mappers that stay are intact.
    result = source.copy()
    result.prune()
    for node in mappers:
        if origins[node.input[0]] <= lifted.keys():
            own = next(n for n in result.nodes if n.output[:1] == node.output[:1])
            own.CopyFrom(helper.make_node("Identity", node.input, node.output))
    result.prune()
    result.inputs = [_as_ids(value) if value.name in lifted else value for value in graph.inputs]
    vocabularies = {name: _vocabulary(*found) for name, found in lifted.items()}
    return Lifted(result, vocabularies, list(_left_in(result, origins, obstacles)))


def _all_nodes(graph: EditedGraph) -> list[NodeProto]:
    inner = (n for node in graph.nodes for body in nested_graphs(node) for n in body.node)
    return [*graph.nodes, *inner]


def _keys(node: NodeProto) -> list[bytes]:
    """Return the tokens of a mapper. Any other node has none."""
    if node.op_type not in _MAPPERS or node.domain != "ai.onnx.ml":
        return []
    lists = (item.strings or item.t.string_data for item in node.attribute if item.name in _KEYS)
    return list(next(lists, ()))


def _fold_masks(graph: EditedGraph) -> dict[str, dict[str, int]]:
    """Make each `Where(Equal(x, token), id, mapper(x))`, which is Keras's mask token, a mapper.

    Returns the token and its id for each such mapper's output.
    """
    makers = graph.makers()
    masked: dict[str, dict[str, int]] = {}
    for node in (node for node in graph.nodes if is_op(node, "Where")):
        equal, mapper = makers.get(node.input[0]), makers.get(node.input[2])
        if equal is None or mapper is None or not is_op(equal, "Equal") or not _keys(mapper):
            continue
        token, value = (graph.constants.get(each.input[1]) for each in (equal, node))
        if token is None or value is None or token.ndim or value.ndim or value.dtype != np.int64:
            continue
        if equal.input[0] == mapper.input[0]:
            output = node.output[0]
            masked[output] = masked.get(mapper.output[0], {}) | {token.item(): value.item()}
            node.CopyFrom(mapper)
            node.output[0] = output
    graph.prune()
    return masked


def _follow_text(graph: EditedGraph) -> tuple[dict[str, set[str]], list[NodeProto], dict[str, str]]:
    """Follow the text inputs through the graph.

    Returns the inputs whose strings each value holds, the mappers that read such values, and for
    the inputs that are also used in another way, what that is.
    """
    texts = (v.name for v in graph.inputs if value_type(v).element == TensorProto.STRING)
    origins, mappers, obstacles = {name: {name} for name in texts}, [], dict[str, str]()
    for node in graph.nodes:
        inputs = set[str]().union(*(origins.get(name, ()) for name in reads(node)))
        moved = node.input if is_op(node, "Concat") else node.input[:1]
        if not inputs or is_op(node, "Shape", "Size"):
            continue
        if _keys(node):
            mappers.append(node)
        elif is_op(node, *_MOVES) and all(name in origins for name in moved):
            origins |= dict.fromkeys(node.output, inputs)
        else:
            obstacles = dict.fromkeys(inputs, f"{node.op_type} also reads its text") | obstacles
    for value in graph.outputs:
        obstacles = dict.fromkeys(origins.get(value.name, ()), "its text is an output") | obstacles
    return origins, mappers, obstacles


def _spread_obstacles(origins: dict[str, set[str]], obstacles: dict[str, str]) -> None:
    """Keep as text every input that is joined to one that stays text."""
    joined = [inputs for inputs in origins.values() if len(inputs) > 1]
    while group := next((g for g in joined if g & obstacles.keys() and g - obstacles.keys()), None):
        other = min(group & obstacles.keys())
        for name in group:
            obstacles.setdefault(name, f"it is joined to {other}, which stays text")


def _mapping(graph: EditedGraph, node: NodeProto, masked: dict[str, int]) -> _Mapping | None:
    """Run a mapper on its tokens and on one that it lacks, if those are text and give int64."""
    try:
        tokens = [key.decode() for key in _keys(node)]
    except UnicodeError:
        return None
    given = helper.make_tensor_value_info(node.input[0], TensorProto.STRING, [None])
    alone = replace(graph, nodes=[node]).part([ValueInfoProto(name=node.output[0])], [given])
    unseen = max(tokens, key=len) + "?"
    (ids,) = open_graph(alone).run({given.name: np.array([*tokens, unseen], object)}).values()
    if ids.dtype != np.int64:
        return None
    return _Mapping(dict(zip(tokens, ids[:-1].tolist(), strict=True)) | masked, int(ids[-1]))


def _vocabulary(mapping: _Mapping, operator: str) -> tuple[SourceVocabulary, int]:
    tokens, ids = Tokens.of(list(mapping.ids)), np.array(list(mapping.ids.values()), np.int64)
    return SourceVocabulary.of(tokens, ids, f"the graph's {operator}"), mapping.default


def _as_ids(value: ValueInfoProto) -> ValueInfoProto:
    changed = copy.deepcopy(value)
    changed.type.tensor_type.elem_type = TensorProto.INT64
    return changed


def _left_in(
    graph: EditedGraph, origins: dict[str, set[str]], obstacles: dict[str, str]
) -> Iterator[str]:
    for node in filter(_keys, _all_nodes(graph)):
        if names := sorted(origins.get(node.input[0], set()) & obstacles.keys()):
            subject, reason = f"of {names[0]}", obstacles[names[0]]
        else:
            subject, reason = f"for {node.output[0]}", "it does not map an input's own text"
        yield f"The vocabulary {subject} stays in the graph, with no metrics, since {reason}."
