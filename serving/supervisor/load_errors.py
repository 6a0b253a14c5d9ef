"""The error for a model that did not load, and where its cause comes from.

A ctrserve backend leaves a status record, which also says whether the remote store was the cause.
There is no record for another backend's model, for a config that Triton refuses, for a model.py
that cannot be imported, or for a process that dies while it loads. For those only, Triton's own
report says what failed, and gives the cause to show. The cause's wording decides nothing.
"""

import re

from embedding_backend.base.errors import Error
from serving.protocol.status import LoadFailure

_IN_LOG = re.compile(r"failed to load '(.+?)' version (\d+): (?:\w+: )*(.+?)(?:\\n|\"?$)")
_CONFIG_IN_LOG = re.compile(r"Poll failed for model directory '(.+?)': (.+?)(?:\\n|\"?$)")
_ENSEMBLE_IN_LOG = re.compile(r"ensemble (.+?) (contains models that are not available.+?)\"?$")
_IN_REPLY = re.compile(r"version (\d+) is at UNAVAILABLE state: (?:\w+: )*(?!unloaded)([^\n]+)")


class LoadError(Error):
    """Triton could not load a model."""

    def __init__(self, failure: LoadFailure) -> None:
        super().__init__(str(failure))
        self.failure = failure


def failure_in_log(line: str) -> LoadFailure | None:
    """Read Triton's report of a failed load, if a line of its log is one."""
    if found := _IN_LOG.search(line):
        return LoadFailure(found[1], int(found[2]), found[3].replace('\\"', '"'))
    if found := _CONFIG_IN_LOG.search(line):
        return LoadFailure(found[1], None, found[2].replace('\\"', '"'), lasting=True)
    if found := _ENSEMBLE_IN_LOG.search(line):
        return LoadFailure(found[1], None, f"it {found[2]}")
    return None


def failure_in_reply(model: str, refusal: str) -> LoadFailure:
    """Read Triton's reply to a request for a load that failed."""
    if found := _IN_REPLY.search(refusal):
        return LoadFailure(model, int(found[1]), found[2].rstrip(";"))
    return LoadFailure(model, None, refusal.strip())
