"""Several requests as one batch, as the Triton backend gives them to an engine."""

from serving.protocol.packed import by_name


def checked(engine, dense, ids, lengths=None, shared=None):
    return engine.inputs.check(by_name(dense, ids, lengths) | (shared or {}))


def score_together(engine, requests):
    """Each request's scores, or its error."""
    return engine.scorer.score(requests).results
