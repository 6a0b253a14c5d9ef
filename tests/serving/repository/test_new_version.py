"""A version is added whole or not at all, whatever else is running or fails."""

import errno
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from embedding_backend.base.errors import InputError
from serving import Engine
from serving.convert.pipeline import convert
from serving.repository.new_version import STAGING_PREFIX, NewVersion
from tests.support.dlrm import Dlrm
from tests.support.states import snapshot


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_scores(folder, model):
    request = model.request(np.random.default_rng(0), 8)
    scores = Engine.load(folder).predict(*request)
    np.testing.assert_allclose(scores, model.scores(*request), atol=1e-5)


def midway(model, action):
    """Return the model's source, made to call `action` once its first tables are written."""
    source = model.source()

    def chunks():
        action()
        yield from source.tables[-1].chunks

    return replace(
        source, tables=(*source.tables[:-1], replace(source.tables[-1], chunks=chunks()))
    )


def test_each_conversion_is_the_next_version_and_the_config_is_kept(tmp_path):
    first, second = Dlrm(0), Dlrm(1)
    first.publish(tmp_path, "m").rename(tmp_path / "m/9")
    config = tmp_path / "m/config.pbtxt"
    config.write_text(edited := config.read_text() + "instance_group { count: 2 }\n")
    assert second.publish(tmp_path, "m") == tmp_path / "m/10"
    assert config.read_text() == edited
    assert_scores(tmp_path / "m", second)
    assert_scores(tmp_path / "m/9", first)


def test_a_version_with_other_tensors_is_refused(tmp_path):
    model = Dlrm()
    model.publish(tmp_path, "m")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"has the tensors dense FP32 \[3\].*another --name"):
        convert(replace(model.source(), weights=None), model.spec, tmp_path, "m")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_conversion_leaves_nothing(tmp_path, fault, exists):
    def fail():
        assert list(tmp_path.rglob("0.rows"))
        raise fault

    model, repository = Dlrm(), tmp_path / "deep/repo"
    if exists:
        model.publish(repository, "m")
    before = snapshot(tmp_path)
    with pytest.raises(type(fault)):
        convert(midway(model, fail), model.spec, repository, "m")
    assert snapshot(tmp_path) == before


def test_what_a_killed_run_left_is_never_a_model_and_is_swept(tmp_path):
    code = (
        "import os, pathlib, sys; from serving.repository.new_version import NewVersion\n"
        "with NewVersion(pathlib.Path(sys.argv[1]), 'm', '') as version:\n"
        "    (version.folder / 'half').touch(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == -signal.SIGKILL
    (left,) = names(tmp_path)
    assert left.startswith(STAGING_PREFIX)
    Dlrm().publish(tmp_path, "m")
    assert names(tmp_path) == ["m"]


def test_concurrent_conversions_each_get_a_version(tmp_path):
    models, together = [Dlrm(seed) for seed in range(4)], threading.Barrier(4, timeout=300)

    def publish(model):
        return convert(midway(model, together.wait), model.spec, tmp_path, "m").folder

    with ThreadPoolExecutor(4) as pool:
        folders = list(pool.map(publish, models))
    assert names(tmp_path) == ["m"]
    assert names(tmp_path / "m") == ["1", "2", "3", "4", "config.pbtxt"]
    for folder, model in zip(folders, models, strict=True):
        assert_scores(folder, model)


def test_a_model_made_meanwhile_with_other_tensors_is_noticed(tmp_path):
    model = Dlrm()
    source = replace(midway(model, lambda: model.publish(tmp_path, "m")), weights=None)
    with pytest.raises(InputError, match="has the tensors"):
        convert(source, model.spec, tmp_path, "m")
    assert names(tmp_path / "m") == ["1", "config.pbtxt"]


@pytest.mark.parametrize("name", ["", "..", "../up", "a/b", ".hidden", "-x", "a\n", "x" * 129])
def test_a_name_cannot_leave_the_repository(tmp_path, name):
    with pytest.raises(InputError, match="cannot name a model"):
        NewVersion(tmp_path, name, "")
