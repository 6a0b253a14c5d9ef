"""Keys and TLS."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http

from embedding_backend.base.errors import InputError
from serving import Client, ServerError
from serving.protocol import access
from serving.protocol.settings import Settings, TlsFiles
from serving.supervisor.server import Server
from tests.support.certificates import tls_files
from tests.support.dlrm import Dlrm
from tests.support.faulty import fault, make_faulty
from tests.support.servers import eventually, serve

pytestmark = pytest.mark.server

API_KEY, ADMIN_KEY = "c2VjcmV0+/api==", "secret-admin"
MODEL = Dlrm()
REQUEST = MODEL.request(np.random.default_rng(0), 4)


@pytest.fixture
def tls(tmp_path):
    for name, text in tls_files().items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_a_server_with_keys_and_tls(tls, tmp_path):
    version = MODEL.publish(tmp_path / "repo", "ads")
    (tmp_path / "key").write_text(f"{API_KEY}\n")
    keys = {"CTRSERVE_API_KEY_FILE": str(tmp_path / "key"), "CTRSERVE_ADMIN_KEY": ADMIN_KEY}
    flags = (f"--tls-cert={tls / 'tls.crt'}", f"--tls-key={tls / 'tls.key'}")
    with serve(tmp_path / "repo", *flags, env=os.environ | keys) as server:
        for protocol, options in (("http", {}), ("grpc", {"tls_ca": tls / "ca.crt"})):
            where = (server.url(protocol), "ads", protocol)
            with Client(*where, api_key=API_KEY, **options) as client:
                scores = client.predict(*REQUEST)
            np.testing.assert_allclose(scores, MODEL.scores(*REQUEST), atol=1e-5)
            for key in (None, ADMIN_KEY):
                client = Client(*where, api_key=key, **options)
                with client, pytest.raises(ServerError, match="key is missing or wrong") as refusal:
                    client.predict(*REQUEST)
                assert refusal.value.status == "UNAUTHENTICATED"
        unencrypted = Client(server.grpc, "ads", api_key=API_KEY, retries=0)
        with unencrypted, pytest.raises(ServerError):
            unencrypted.predict(*REQUEST)
        with tritonclient.http.InferenceServerClient(server.http) as plain:
            assert plain.get_model_repository_index({"admin-key": ADMIN_KEY})[0]["name"] == "ads"
            with pytest.raises(tritonclient.http.InferenceServerException, match="restricted"):
                plain.get_model_repository_index({"admin-key": API_KEY, "api-key": API_KEY})

        shutil.copytree(version, version.with_name(".2")).rename(version.with_name("2"))
        server.wait_for("model ads serves version 2")
        said = server.log.read_text() + server.scrape()
        assert API_KEY not in said
        assert ADMIN_KEY not in said


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"": ""}, "the key in CTRSERVE_API_KEY must be 8 to 256"),
        ({"": "two secret words"}, "must be 8 to 256"),
        ({"_FILE": "/absent"}, r"cannot read /absent \(CTRSERVE_API_KEY_FILE\)"),
        ({"": "secret-one", "_FILE": "/absent"}, "not both"),
    ],
)
def test_a_bad_key_is_refused_and_not_repeated(monkeypatch, variables, message):
    for suffix, value in variables.items():
        monkeypatch.setenv(access.API_KEY + suffix, value)
    with pytest.raises(InputError, match=message) as refusal:
        access.read_key(access.API_KEY)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("certificate", ["for another name", "expired"])
def test_a_model_is_reloaded_under_tls_whatever_the_certificate(tmp_path, certificate):
    """Unless it has expired, the reload holds up no HTTP client of another model."""
    files = tls_files("*.ads.example", days_left=-0.5 if certificate == "expired" else 1)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    make_faulty(MODEL.publish(tmp_path / "repo", "ads"), tmp_path)
    MODEL.publish(tmp_path / "repo", "steady")
    flags = (f"--tls-cert={tmp_path / 'tls.crt'}", f"--tls-key={tmp_path / 'tls.key'}")
    with (
        serve(tmp_path / "repo", *flags) as server,
        Client(server.http, "steady", "http", timeout=10, retries=0) as client,
    ):
        scores = client.predict(*REQUEST)
        with fault(tmp_path, "shut load"):
            server.backends("ads")[0].kill()
            eventually((tmp_path / "reached").exists, 120)
            if certificate != "expired":
                np.testing.assert_array_equal(client.predict(*REQUEST), scores)
        server.wait_for("serving again: model ads")


def test_a_certificate_needs_its_own_key(tls):
    with pytest.raises(InputError, match="must be a PEM certificate and its own key"):
        access.triton_flags(Settings(tls=TlsFiles(tls / "ca.crt", tls / "tls.key")), ADMIN_KEY)


@pytest.mark.parametrize(("host", "warned"), [("0.0.0.0", True), ("::1", False)])
def test_exposing_the_old_triton_is_warned_of(tmp_path, caplog, monkeypatch, host, warned):
    """The repository is absent, so nothing ever listens."""
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="no such folder"):
        Server(Path(tmp_path, "absent"), Settings(host=host, device="cpu")).__enter__()
    assert ("published flaws" in caplog.text) == warned
