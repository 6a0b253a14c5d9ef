"""From a whole graph to the checked stages of its shared calls."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from embedding_backend.base.errors import InputError
from serving.convert.named.analysis import Analysis, CheckedRequest, largest_difference
from serving.convert.named.cut import Cut, folded_cut, plain_cut
from serving.convert.named.dependence import sized_by_values
from serving.convert.named.examples import runs
from serving.convert.named.graph import EditedGraph
from serving.convert.named.shared.concats import delay_concats
from serving.convert.named.shared.hoist import hoist
from serving.convert.named.shared.linears import split_linears
from serving.convert.named.shared.once_forms import OnceForms
from serving.convert.named.shared.requests import (
    accepted_requests,
    large_requests,
    other_lengths,
    traced_requests,
)
from serving.convert.named.shared.rows import find_rows_input
from serving.convert.named.shared.stages import SharedStages, divide
from serving.convert.named.shared.traces import SharingGraph, Traces
from serving.convert.named.shared.weighted_sums import multiply_weighted_sums
from serving.convert.named.sites import Site, tables_of
from serving.convert.named.trial import TrialRun
from serving.protocol.named import Tensors

_Rewrite = Callable[[SharingGraph, Traces], SharingGraph]

# They are tried in turn. A rewritten graph rounds otherwise, which a few graphs cannot bear.
_REWRITES: tuple[tuple[_Rewrite, ...], ...] = (
    (delay_concats, split_linears, multiply_weighted_sums),
    (),
)
_SLACK = 10  # times the tolerance, at other lengths, since longer sums round more


@dataclass(frozen=True)
class Sharing:
    """How a model takes shared calls."""

    rows_input: str = ""  # an own input whose first size is the number of rows
    calls: Sequence[Tensors] = ()  # some shared calls that the graph accepts
    stages: SharedStages | None = None
    notes: Sequence[str] = ()


def share_inputs(
    graph: EditedGraph, sites: Sequence[Site], analysis: Analysis, shared: Sequence[str]
) -> Sharing:
    """Make and check the stages for calls that give the `shared` inputs as one row."""
    if not shared:
        return Sharing()
    tables = tables_of(sites)
    whole = TrialRun(analysis.cut, tables)
    accepted = accepted_requests(graph, analysis, whole)
    rows_input = find_rows_input(analysis.signature, shared, accepted, whole)
    requests = traced_requests(accepted, whole, shared, batched=analysis.signature.batched)

    def as_call(request: Tensors) -> CheckedRequest:
        return CheckedRequest(request | {n: request[n][:1] for n in shared}, whole(request))

    checked = list(map(as_call, [*requests, *large_requests(analysis, requests[-1])]))
    resized = [
        as_call(r) for r in other_lengths(analysis.signature, requests[-1]) if runs(whole, r)
    ]
    calls = [request.inputs for request in checked]
    batched = analysis.signature.batched
    by_row = [name for name in calls[0] if name not in shared] if batched else [rows_input]
    for rewrites in _REWRITES:
        try:
            sharing = _with_plain_sites(graph, sites, shared, batched=batched)
            if rewrites:  # They would slow down what is computed for every row after all.
                once = OnceForms(sharing, Traces(sharing, requests), by_row)
                sharing = replace(sharing, per_row=once.per_row_values())
            for rewrite in rewrites:
                sharing = rewrite(sharing, Traces(sharing, requests))
            hoisted = hoist(sharing, Traces(sharing, requests), by_row)
            cut = _cut(hoisted, calls, rows_input)
            trial = TrialRun(cut, tables)
            # The server gives the whole graph any call on which these stages fail.
            scored = [call for call in resized if runs(trial, call.inputs)]
            error = largest_difference(trial, checked)
            if (at_lengths := largest_difference(trial, scored)) > _SLACK * analysis.tolerance:
                error = max(error, at_lengths)
            if error <= analysis.tolerance:
                return Sharing(rows_input, calls, divide(cut, shared, tables, calls[0]))
            cause = f"its outputs then move by {error:.1e}"
        except InputError as failure:
            cause = f"that fails: {failure}"
    note = (
        "The shared inputs are repeated on arrival, so shared calls are smaller but no faster. "
        f"The graph cannot take them as one row, since {cause}"
    )
    return Sharing(rows_input, calls, notes=[note])


def _with_plain_sites(
    graph: EditedGraph, sites: Sequence[Site], shared: Collection[str], *, batched: bool
) -> SharingGraph:
    """Copy a graph, in which each site's Gather reads its index with no map of keys between."""
    graph = graph.copy()
    makers = graph.makers()
    for site in sites:
        makers[site.output].input[1] = site.index
    return SharingGraph(graph, sites, shared, batched).with_nodes(graph.nodes, sites)


def _cut(hoisted: SharingGraph, calls: Sequence[Tensors], rows_input: str) -> Cut:
    """Cut the graph of shared calls, such that no lookup has both shared ids and own ones."""
    graph, sites = hoisted.graph, hoisted.sites
    own = graph.reached_from(v.name for v in graph.inputs if v.name not in hoisted.shared)
    uneven = sized_by_values(graph)
    even = [number for number, site in enumerate(sites) if site.index not in uneven]
    of_one_row = {number for number in even if sites[number].index not in own}
    by_row = set(even) - of_one_row if hoisted.batched else set()
    trial = TrialRun(plain_cut(graph, sites), tables_of(sites))
    for call in calls:
        lengths = [index.shape[:1] for index in trial.indices(call)]
        of_one_row = {number for number in of_one_row if lengths[number] == (1,)}
        by_row = {number for number in by_row if lengths[number] == call[rows_input].shape[:1]}
    return folded_cut(graph, sites, hoisted.constants(), of_one_row, by_row)
