"""`Client` takes and refuses the same calls as `Engine`, whatever a model shares."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from embedding_backend import InputError
from serving import Client, Engine, ServerError
from serving.convert.pipeline import convert
from tests.support.dlrm import Dlrm, shared_call
from tests.support.servers import serve

pytestmark = pytest.mark.server

# The features that each model shares, and whether it shares its dense values.
SHARES = {
    "nothing": ((), False),
    "dense": ((), True),
    "features": (("user", "history"), False),
    "both": (("user", "history"), True),
    "tables_only": (("user", "history"), False),
}
PER_ROW = ("dense", "ids", "lengths")
NAMES = (*PER_ROW, "shared_dense", "shared_ids", "shared_lengths")


def model(name):
    dlrm, (features, dense) = Dlrm(), SHARES[name]
    dlrm.spec = replace(dlrm.spec, shared_features=features, shared_dense=dense)
    return dlrm


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    for name in SHARES:
        dlrm = model(name)
        source = replace(dlrm.source(), weights=None) if name == "tables_only" else dlrm.source()
        convert(source, dlrm.spec, folder, name)
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository, "--device", "cpu", "--threads", "1") as running:
        yield running


def calls(name):
    """Sound calls, each with any subset of its arguments, and with any one of them misshapen."""
    for ragged in (False, True):
        rows, own, shared = shared_call(model(name), np.random.default_rng(0), 3, ragged=ragged)
        spare = {"dense": rows[0], "lengths": np.ones((3, 4), int), "shared_dense": rows[0][0]}
        spare |= {"shared_ids": [1] * 4, "shared_lengths": [1, 3]}
        for per_row, once in ((rows, {}), (own, shared)):
            sound = dict.fromkeys(NAMES) | dict(zip(PER_ROW, per_row, strict=True)) | once
            if name == "tables_only":
                sound["dense"] = None
            full = {key: spare.get(key) if sound[key] is None else sound[key] for key in NAMES}
            for kept in itertools.product((True, False), repeat=len(NAMES)):
                yield {k: full[k] if keep else None for k, keep in zip(NAMES, kept, strict=True)}
            for key in NAMES:
                value = np.asarray(full[key])
                shapes = (value[..., :0], value[..., 1:], value[:0], value[1:], value[None])
                for changed in (*shapes, value[0], value.tolist(), value * 1.0, value * 0):
                    yield sound | {key: changed}
            for count, width in ((0, None), (0, 0), (0, 1), (1, None), (3, 0)):
                cut = {k: sound[k][:count] for k in PER_ROW if sound[k] is not None}
                yield sound | cut | {"ids": sound["ids"][:count, :width]}
            if ragged and "shared_ids" in once:
                yield sound | {"shared_ids": [], "shared_lengths": [0, 0]}


def outcome(caller, call):
    """The output, or None if the call is refused as a bad one."""
    try:
        return caller.predict(**call)
    except InputError:
        return None
    except ServerError as error:
        if error.status != "INVALID_ARGUMENT":
            raise
        return None


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("name", SHARES)
def test_both_take_and_refuse_the_same_calls(repository, server, name, protocol):
    engine = Engine.load(repository / name)
    refused = []
    with Client(server.url(protocol), name, protocol, timeout=20) as client:
        for call in calls(name):
            expected, actual = outcome(engine, call), outcome(client, call)
            shapes = {key: np.shape(value) for key, value in call.items() if value is not None}
            assert (actual is None) == (expected is None), shapes
            refused.append(expected is None)
            if expected is not None:
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), shapes
                np.testing.assert_allclose(actual, expected, atol=2e-6, err_msg=str(shapes))
    assert 20 < sum(refused) < len(refused) - 20


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_lengths_go_with_shared_dense_values_and_no_shared_feature(server, protocol):
    dlrm = model("dense")
    rows, own, shared = shared_call(dlrm, np.random.default_rng(0), 5, ragged=True)
    with Client(server.url(protocol), "dense", protocol) as client:
        np.testing.assert_allclose(client.predict(*own, **shared), dlrm.scores(*rows), atol=2e-6)
