"""Requests with no rows, replies that are too large, and more tables than descriptors."""

import resource

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from serving import Client
from tests.support.models import Twin, assert_same_bits, random_table
from tests.support.plain import plain_infer
from tests.support.servers import ctrserve, serve

pytestmark = pytest.mark.server

TABLES, WIDTH = 600, 4
TWIN = Twin([random_table(f"t{number:03}", 8, WIDTH, hashed=True) for number in range(TABLES)])
REPLY_ROWS = (1 << 20) // (4 * TABLES * WIDTH)


def limit_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A model of tables only, whose replies may have 1 MiB."""
    folder = tmp_path_factory.mktemp("limits")
    for name, data in TWIN.tables.items():
        (folder / "tables" / name).mkdir(parents=True)
        data.ids.tofile(folder / "tables" / name / "key")
        data.rows.tofile(folder / "tables" / name / "emb_vector")
    options = {"preexec_fn": limit_descriptors}
    ctrserve("convert", folder / "tables", "--out", folder / "repo", "--name=m", **options)
    with serve(folder / "repo", "--set=max_reply_mib=1", **options) as running:
        yield running


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_client_splits_a_batch_whose_reply_would_be_too_large(server, protocol):
    ids, _ = TWIN.request(np.random.default_rng(0), 3)
    copies = REPLY_ROWS
    with Client(server.url(protocol), "m", protocol) as client:
        vectors = client.predict(None, np.tile(ids, (copies, 1)))
    assert_same_bits(vectors, np.tile(TWIN.pool(ids), (copies, 1)))


def test_a_reply_over_the_limit_is_refused_and_joined_batches_are_bounded(server):
    ids = np.zeros((REPLY_ROWS + 1, TABLES), np.int64)
    assert len(plain_infer(server, "grpc", "m", ids=ids[1:]).as_numpy("embeddings")) == REPLY_ROWS
    message = f"over the limit of 1 MiB .* at most {REPLY_ROWS} rows"
    with pytest.raises(InferenceServerException, match=message) as refusal:
        plain_infer(server, "grpc", "m", ids=ids)
    assert refusal.value.status() == "StatusCode.INVALID_ARGUMENT"

    request = service_pb2.ModelInferRequest(model_name="m", raw_input_contents=[ids[:60].tobytes()])
    request.inputs.add(name="ids", datatype="INT64", shape=[60, TABLES])
    with grpc.insecure_channel(server.grpc) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        for reply in [stub.ModelInfer.future(request, timeout=60) for _ in range(20)]:
            reply.result()
        (model,) = stub.ModelStatistics(service_pb2.ModelStatisticsRequest(name="m")).model_stats
    assert max(batch.batch_size for batch in model.batch_stats) <= 2 * REPLY_ROWS


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_request_with_no_rows_is_refused(server, protocol):
    with pytest.raises(InferenceServerException, match="ids: the request has no rows") as refusal:
        plain_infer(server, protocol, "m", ids=np.empty((0, 0), np.int64))
    assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")
