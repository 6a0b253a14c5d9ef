"""The names that a release's docs showed keep working, wherever their code has moved."""

import importlib.util
import pkgutil

import pytest

NAMES = """
    embedding_backend:open_tables embedding_backend:Error embedding_backend:InputError
    embedding_backend:FormatError embedding_backend:DeviceError embedding_backend:StoreError
    embedding_backend.formats.registry:read_tables
    serving:Client serving:Engine serving:ServerError serving:convert_module serving.quality:auc
    serving.training.criteo:Log serving.training.criteo:read_log serving.training.trainer:train
    serving.training.synthetic:write_synthetic_log
"""
COMMANDS = """
    serving.deploy.fetch serving.deploy.probe serving.deploy.smoke
    loadtests.capacity loadtests.locustfile loadtests.soak.__main__ loadtests.metrics_cost.__main__
    loadtests.bench.conversion loadtests.bench.larger_than_memory loadtests.bench.quantised
"""


@pytest.mark.parametrize("name", NAMES.split())
def test_a_documented_name_can_be_imported(name):
    assert callable(pkgutil.resolve_name(name))


@pytest.mark.parametrize("module", COMMANDS.split())
def test_a_documented_module_is_still_there(module):
    assert importlib.util.find_spec(module) is not None
