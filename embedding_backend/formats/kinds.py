"""The names of the table formats, as `--from` takes them. Each is also its reader's module.

This module imports nothing, so that `--help` can list the formats without loading their readers.
"""

FRAMEWORKS = ("hugectr", "sok", "tfra", "deeprec", "paddle", "mindspore", "dynamicemb")
CONTAINERS = ("npy", "safetensors", "parquet")  # general files, which any program may write
PYTORCH = "pytorch"  # detected last, since a checkpoint often lies beside tables made from it
TABLE_FORMATS = (*FRAMEWORKS, *CONTAINERS, PYTORCH)
