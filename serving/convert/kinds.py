"""The names of the whole models' checkpoints, as `--from` takes them.

This module imports nothing, so that `--help` can list them without loading their readers.
"""

GRAPH = "onnx"  # a whole graph, which becomes a named model
MODELS = ("ctrserve", "torchrec", "dlrm")
