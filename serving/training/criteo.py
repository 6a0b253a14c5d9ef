"""The public names for reading a click log to train on."""

from serving.logs.criteo import Log, read_log

__all__ = ["Log", "read_log"]
