"""Converting a whole ONNX graph into a named model, by cutting it at its lookups.

`graph_file` reads it, `sites` finds the lookups, and `cut` makes the index graph and the dense
graph. Neither graph is understood, only run: `fold` recognises patterns for speed alone, and
`trial` runs the result to compare it with the source. `batching` decides whether requests are
joined, and `meaning` compares with the last version. `pipeline` takes those steps in order.
"""
