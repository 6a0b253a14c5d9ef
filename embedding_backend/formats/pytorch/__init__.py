"""Readers of what PyTorch saves. None imports torch or runs a checkpoint's code, and each streams.

`loading.load` is the way in, and gives a `checkpoint.Checkpoint`. `tables.py` makes a table format
of that, and `serving.convert.checkpoints` finds whole models in it.
"""

from embedding_backend.formats.pytorch.tables import FORMAT

__all__ = ["FORMAT"]
