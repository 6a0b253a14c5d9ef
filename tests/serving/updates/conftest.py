import shutil

import pytest

from tests.support.deltas import Model, varied
from tests.support.valkey_fixtures import server

__all__ = ["server"]


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    repository = tmp_path_factory.mktemp("pristine")
    varied().publish(repository, "m")
    return repository


@pytest.fixture
def model(pristine, tmp_path):
    return Model(shutil.copytree(pristine, tmp_path / "repo") / "m")
