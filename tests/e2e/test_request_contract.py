"""One contract for every way of calling a model: in process, over gRPC and over HTTP."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest

from embedding_backend import InputError
from serving import Client, Engine, ServerError
from serving.convert.pipeline import convert
from tests.support.dlrm import HOURLY, Dlrm, hourly_graph, shared_call
from tests.support.models import assert_same_bits
from tests.support.servers import serve

CACHE = "2%"
TRANSFORMS = ("none", "log1p", "log3p")
MODELS = {name: Dlrm(transform=name) for name in TRANSFORMS}
MODELS["cross"], MODELS["sharing"] = Dlrm(cross_rank=4), Dlrm(seed=1)
MODELS["sharing"].spec = replace(
    MODELS["sharing"].spec, shared_features=("user", "history"), shared_dense=True
)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder, plain = tmp_path_factory.mktemp("contract"), MODELS["none"]
    for name, dlrm in MODELS.items():
        dlrm.publish(folder, name)
    convert(plain.source().with_graph(hourly_graph()), plain.spec, folder, "hourly")
    convert(replace(plain.source(), weights=None), plain.spec, folder, "lookup")
    return folder


@pytest.fixture(scope="module")
def triton(repository):
    with serve(repository, "--cache", CACHE, "--device", "cpu", "--threads", "1") as running:
        yield running


@dataclass(frozen=True)
class Caller:
    open: object  # from a model's name to a context manager for something with `predict`
    in_process: bool

    def predict(self, model, *arguments, **shared):
        with self.open(model) as opened:
            return opened.predict(*arguments, **shared)

    @contextlib.contextmanager
    def refuses(self, message, by_triton=None):
        """`by_triton` is the message where Triton or the client sees the fault before the model."""
        if self.in_process:
            with pytest.raises(InputError, match=message):
                yield
        elif by_triton is None:
            with pytest.raises(ServerError, match=message) as refusal:
                yield
            assert refusal.value.status == "INVALID_ARGUMENT"
        else:
            with pytest.raises((InputError, ServerError), match=by_triton) as refusal:
                yield
            assert getattr(refusal.value, "status", "INVALID_ARGUMENT") == "INVALID_ARGUMENT"


@pytest.fixture(
    scope="module",
    params=["engine", *(pytest.param(p, marks=pytest.mark.server) for p in ("grpc", "http"))],
)
def caller(request, repository):
    if request.param == "engine":
        engines = {path.name: Engine.load(path, cache=CACHE) for path in repository.iterdir()}
        return Caller(lambda model: contextlib.nullcontext(engines[model]), in_process=True)
    url = request.getfixturevalue("triton").url(request.param)
    return Caller(lambda model: Client(url, model, request.param), in_process=False)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("rows", "ragged"), [(1, False), (300, True), (300, False), (1100, False)])
def test_scores_match_torch(caller, transform, rows, ragged):
    dlrm = MODELS[transform]
    dense, ids, lengths = dlrm.request(np.random.default_rng(0), rows, ragged=ragged)
    if transform != "none":
        dense[::3, 1] = np.nan
    scores = caller.predict(transform, dense, ids, lengths)
    assert (scores.dtype, scores.shape) == (np.float32, (rows, 1))
    np.testing.assert_allclose(scores, dlrm.scores(dense, ids, lengths), atol=1e-6)


def test_every_bag_may_be_empty(caller):
    dense, ids, lengths = MODELS["none"].request(np.random.default_rng(0), 3, ragged=True)
    empty = (dense, ids[:, :0], lengths * 0)
    np.testing.assert_allclose(
        caller.predict("none", *empty), MODELS["none"].scores(*empty), atol=1e-6
    )


def test_a_model_with_no_dense_part_gives_the_pooled_vectors(caller):
    twin = MODELS["none"].twin
    ids, lengths = twin.request(np.random.default_rng(0), 9, ragged=True)
    assert_same_bits(caller.predict("lookup", None, ids, lengths), twin.pool(ids, lengths))


@pytest.mark.parametrize(("rows", "ragged"), [(1, False), (3, True), (8200, False)])
def test_a_shared_call_scores_as_its_rows_do(caller, rows, ragged):
    dlrm = MODELS["sharing"]
    broadcast, own, shared = shared_call(dlrm, np.random.default_rng(5), rows, ragged=ragged)
    expected = dlrm.scores(*broadcast)
    np.testing.assert_allclose(caller.predict("sharing", *own, **shared), expected, atol=2e-6)
    np.testing.assert_allclose(caller.predict("sharing", *broadcast), expected, atol=2e-6)


def test_a_flood_of_unknown_ids_changes_no_score(caller):
    rng = np.random.default_rng(3)
    request = MODELS["none"].request(rng, 64)
    before = caller.predict("none", *request)
    for _ in range(3):
        caller.predict("none", np.zeros((8192, 3)), rng.integers(1 << 40, 1 << 62, (8192, 7)))
    np.testing.assert_array_equal(caller.predict("none", *request), before)


@pytest.mark.parametrize(
    ("model", "name", "value", "message"),
    [
        ("none", "dense", np.nan, "dense: row 2, column 1 is NaN"),
        ("none", "dense", np.inf, "dense: row 2, column 1 is infinite"),
        ("log1p", "dense", np.inf, "dense: row 2, column 1 is infinite"),
        ("log1p", "dense", -1e300, "dense: row 2, column 1 is infinite"),
        ("log3p", "dense", -3, "dense: row 2, column 1 is -3.0, and the log3p"),
        ("none", "lengths", -1, "lengths: row 2 has the negative length -1 for feature 'item'"),
        ("none", "lengths", (1 << 31) - 1, "lengths: row 2 adds up to"),
        ("none", "lengths", 1 << 32, "lengths: row 2 adds up to"),
    ],
)
def test_a_bad_value_is_named_with_its_row(caller, model, name, value, message):
    dense, ids, lengths = MODELS[model].request(np.random.default_rng(1), 4, ragged=True)
    given = {"dense": dense.astype(np.float64), "ids": ids, "lengths": lengths.astype(np.int64)}
    given[name][2, 1] = value
    with caller.refuses(message):
        caller.predict(model, **given)


def test_a_bad_shape_or_type_is_named(caller):
    dense, ids, _ = MODELS["none"].request(np.random.default_rng(1), 4)
    for arguments, message, by_triton in (
        ((dense, ids[:, :5]), "ids: each row has 5 ids", None),
        ((dense[:3], ids), r"dense: expected shape \[4, 3\]", "batch size does not match"),
        (
            (dense[:, :2], ids),
            r"dense: expected shape \[4, 3\]",
            "unexpected shape for input 'dense'",
        ),
        (
            (None, ids, np.ones((4, 4), int)),
            "dense: missing; this model takes 3 values a row",
            None,
        ),
        ((dense, None), "ids: missing", "ids: missing"),
        ((dense, ids * 1.0), "ids: expected integers", "ids: expected integers"),
    ):
        with caller.refuses(message, by_triton):
            caller.predict("none", *arguments)


def test_a_bad_shared_call_is_named(caller):
    rows, own, shared = shared_call(MODELS["sharing"], np.random.default_rng(0), 4)
    not_one_row = "shared_ids: expected one row"
    for arguments, changes, message, by_triton in (
        (own, {"shared_ids": None}, "shared_ids: missing", None),
        (own, {"shared_ids": np.ones((4, 4), int)}, not_one_row, not_one_row),
        (own, {"shared_ids": [1] * 5}, "shared_ids: each row has 5 ids", None),
        # Padding to the 4 rows would hide each of these three.
        (own, {"shared_ids": [1, 2]}, "shared_ids: each row has 2 ids", None),
        (own, {"shared_dense": [1]}, r"shared_dense: expected shape \[1, 3\]", None),
        (own, {"shared_ids": [1], "shared_lengths": [1, 1]}, "shared_lengths: row 0 adds up", None),
        (own, {"shared_lengths": [1, -1]}, "shared_lengths: row 0 has the negative length", None),
        (own, {"shared_dense": [0, np.inf, 0]}, "shared_dense: row 0, column 1 is infinite", None),
        ((rows[0], *own[1:]), {}, "dense: a shared call sends shared_dense in its place", None),
        ((None, *rows[1:]), {}, "ids: each row has 7 ids", None),
    ):
        with caller.refuses(message, by_triton):
            caller.predict("sharing", *arguments, **(shared | changes))
    with caller.refuses("shares no input", "unexpected inference input 'shared_"):
        caller.predict("none", *own, **shared)


def test_a_row_that_overflows_the_model_is_named(caller):
    dense, ids, _ = MODELS["cross"].request(np.random.default_rng(0), 2)
    dense[1] = 3e38, -3e38, 3e38
    with caller.refuses("dense: row 1 has no score"):
        caller.predict("cross", dense, ids)


def test_a_row_that_the_graph_refuses_is_named(caller):
    ids = MODELS["none"].request(np.random.default_rng(0), 3)[1]
    good, bad = (np.tile(hours, (3, 1)).T for hours in ([0, 5, 23], [1, 24, 2]))
    np.testing.assert_array_equal(caller.predict("hourly", good, ids), HOURLY[[0, 5, 23], None])
    with caller.refuses("dense: row 1 has no score"):
        caller.predict("hourly", bad, ids)


def test_callers_at_once_get_their_own_scores_and_their_own_errors(caller):
    dlrm, rng = MODELS["none"], np.random.default_rng(2)
    requests = [dlrm.request(rng, 1 + n % 5, ragged=True, longest=1 + n % 7) for n in range(80)]

    def send(number):
        dense, ids, lengths = requests[number]
        if number % 4:
            scores = caller.predict("none", dense, ids, lengths)
            np.testing.assert_allclose(scores, dlrm.scores(dense, ids, lengths), atol=1e-6)
        else:
            with caller.refuses(f"row 0 has the negative length {-1 - number} "):
                caller.predict("none", dense, ids, lengths * 0 - 1 - number)

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(send, range(len(requests))))
