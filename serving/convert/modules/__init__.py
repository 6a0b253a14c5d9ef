"""Converting a live torch module, into a packed model (`packed`) or a named one (`named`).

For a named model, `call` turns the module into a function of named tensors, `branches` refuses what
a trace would freeze, and `export` traces it, with the lookups of `plain_lookups` and `jagged`.
`sizes` finds which axes may vary. The graph then takes the path of any ONNX file.
"""
