"""The spec, the check before publishing, and --score."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from embedding_backend.base.errors import Error, InputError
from embedding_backend.store.reader import LocalStore
from embedding_backend.store.schema import Feature
from serving import Engine
from serving.convert import pipeline, writing
from serving.convert.spec import read_spec
from serving.logs.criteo import read_log
from serving.training.checkpoint import save_checkpoint
from serving.training.synthetic import write_synthetic_log
from serving.training.trainer import train
from tests.support.dlrm import Dlrm
from tests.support.states import saved, torchrec_state

SPEC = '[tables.a]\npadding_id = 18446744073709551615\n[[features]]\nname = "a"\nbag = 2\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spec_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "s.toml").write_bytes(SPEC.replace("\n", "\r\n").encode(encoding))
    spec = read_spec(tmp_path / "s.toml")
    assert (spec.tables, spec.features) == ({"a": {"padding_id": -1}}, (Feature("a", "a", bag=2),))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("[dense", "is not valid TOML"),
        ('[dense]\ntransfrom = "none"', "unknown key 'transfrom'; did you mean 'transform'"),
        ('[dense]\ntransform = "log"', "transform must be none, log1p or log3p"),
        ('[dense]\noutput = "score"', "output must be logit or probability"),
        ('[dense]\noutput = "probability"', "describes a --dense graph"),
        ('[dense]\ncolumns = "a"', "must be a list of names"),
        ('[dense]\ncolumns = ["a"]', "has 1 names, but the model takes 3"),
        ('[features]\nname = "a"', "double brackets"),
        ("[[features]]\nbag = 1", "number 1 has no name"),
        ('[[features]]\nname = "shop"', "there is no table 'shop'"),
        ('[[features]]\nname = "user"\npooling = "max"', "pooling must be"),
        ("[tables.shop]\nmodulo = true", "settings for table 'shop'"),
        ("[tables.user]\ndefault = [1, 2]", "default has 2 values"),
        ('[tables.user]\nfrom = "npy"', 'needs source = "PATH"'),
        ('[tables.user]\nsource = "absent.npy"', r"absent\.npy does not exist"),
        ("".join(f'[[features]]\nname="{n}"\ntable="user"\n' for n in "abc"), "reads table 'item'"),
    ],
)
def test_a_bad_spec_is_refused(tmp_path, repo, run, spec, cause):
    with pytest.raises(InputError, match=cause):
        run(saved(tmp_path, torchrec_state()), spec=spec)
    assert not repo.exists()


def test_a_trained_checkpoint_keeps_its_scores_transform_and_counts(tmp_path, repo, run):
    write_synthetic_log(tmp_path / "log.tsv", 100, seed=0)
    log, path = read_log(tmp_path / "log.tsv"), tmp_path / "model.safetensors"
    checkpoint = train(log).checkpoint
    save_checkpoint(checkpoint, path)
    assert "Assumed" not in run(path)
    scores = Engine.load(repo / "m").predict(log.dense, log.ids)
    assert_allclose(scores, checkpoint.predict(log.dense, log.ids), atol=1e-6)
    counts = np.concatenate([table.counts for table in checkpoint.tables])
    assert f"kept {(counts >= 5).sum()} of {len(counts)} rows" in run(path, "--min-count", 5)
    with pytest.raises(InputError, match="was trained with 'log1p'"):
        run(path, spec='[dense]\ntransform = "none"')


def test_the_check_catches_a_wrong_graph(repo, monkeypatch):
    def swapped_pairs(weights, *arguments, build=pipeline.build_graph):
        first = weights.top[0]
        columns = [*range(first.weight.shape[1] - 2), -1, -2]
        top = (replace(first, weight=first.weight[:, columns]), *weights.top[1:])
        return build(replace(weights, top=top), *arguments)

    monkeypatch.setattr(pipeline, "build_graph", swapped_pairs)
    with pytest.raises(Error, match=r"scores differ from torch's .* nothing was published"):
        Dlrm().publish(repo, "m")
    assert not repo.exists()


@pytest.mark.parametrize("scored", [True, False])
def test_the_check_catches_rows_stored_under_the_wrong_ids(repo, monkeypatch, scored):
    def shifted(folder, number, table, chunks, write=writing.write_table):
        moved = (replace(chunk, rows=np.roll(chunk.rows, 1, axis=0)) for chunk in chunks)
        return write(folder, number, table, moved)

    monkeypatch.setattr(writing, "write_table", shifted)
    model = Dlrm()
    source = model.source() if scored else replace(model.source(), weights=None)
    with pytest.raises(Error, match="differ from"):
        pipeline.convert(source, model.spec, repo, "m")


def test_progress_names_each_step_and_counts_rows(repo):
    model, steps = Dlrm(), []
    pipeline.convert(model.source(), model.spec, repo, "m", lambda *step: steps.append(step))
    assert steps[:3] == [
        ("Writing user", 3000, 3000),
        ("Indexing user", 0, None),
        ("Writing item", 2000, 2000),
    ]


@pytest.fixture
def scored(tmp_path, run):
    def convert(body, function="priority"):
        np.savez(tmp_path / "t.npz", ids=[5, 6], rows=np.float32([[1], [2]]), counts=[10, 20])
        (tmp_path / "f.py").write_text(f"def priority(table, ids, rows, counts):\n    {body}\n")
        run(tmp_path / "t.npz", "--score", f"{tmp_path / 'f.py'}:{function}")

    return convert


def test_a_score_function_sets_priorities_and_cannot_change_rows(repo, scored):
    scored("rows *= 0; return ids + counts + len(table)")
    table = LocalStore(repo / "m/1").tables[0]
    assert table.priorities.tolist() == [16, 27]
    assert table.rows.view(np.float32).tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("return ids", "other"), "defines no function 'other'"),
        (("return (",), "failed to run"),
        (("return 1 / 0",), "failed on table 't': ZeroDivisionError"),
        (("return ids / 2",), "one integer for each of the 2 ids"),
        (("return ids - 6",), "gave id 5 of table 't' the score -1"),
    ],
)
def test_a_bad_score_function_is_refused(repo, scored, arguments, cause):
    with pytest.raises(InputError, match=cause):
        scored(*arguments)
    assert not repo.exists()


def test_writing_a_version_needs_neither_tritonclient_nor_the_readers():
    code = (
        "import sys; sys.modules.update(tritonclient=None, pyarrow=None, google_crc32c=None);"
        "from serving.convert.pipeline import describe, write_version"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
