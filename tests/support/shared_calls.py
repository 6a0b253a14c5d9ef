"""Shared calls to named models."""

from unittest import mock

from serving.convert.spec import InputSettings, Spec


def sharing(*names):
    return Spec(inputs={name: InputSettings(shared=True) for name in names})


def infer_unrepeated(engine, call):
    """Score a shared call, and fail if the engine falls back on the whole graph for it."""
    with mock.patch.object(engine.named, "_whole", None):
        return engine.infer(call)
