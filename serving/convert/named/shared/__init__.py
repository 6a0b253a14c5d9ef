"""The graphs for a named model's shared calls, in which some inputs have one row for all.

`concats`, `linears` and `weighted_sums` first rewrite the graph so that shared and own values meet
as late as they can, without changing what it computes. `once_forms` finds what can be computed on
one row, and `hoist` makes the graph that does so. `pipeline` cuts the result at its lookups, and
compares it with the whole graph on the repeated row. `traces` runs the graph for all of those,
since shape inference loses track of most sizes in an exported model.
"""
