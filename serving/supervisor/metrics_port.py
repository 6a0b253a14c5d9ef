"""The metrics port, on which the supervisor serves Triton's page together with its own series.

Only a backend can put a series on Triton's page, and a model that is down has none. Triton also
keeps the series of a dead backend for ever, so those are left out here.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any, Self
from urllib.parse import urlsplit

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from embedding_backend.base.errors import Error
from serving.protocol import heartbeat
from serving.protocol.metrics_page import Scraper
from serving.protocol.settings import Settings
from serving.supervisor import ports
from serving.supervisor.watched_model import WatchedModel

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BACKEND_SERIES = re.compile(r'^ctrserve_.*?[{,]pid="(\d+)".*\n', re.MULTILINE)


def metrics_page(
    models: Sequence[WatchedModel], triton_port: int | None, status_folder: Path
) -> str:
    """Make the page. `triton_port` is that of Triton's own, or None while Triton is not serving."""
    own = _own_series(models, serving=triton_port is not None)
    if triton_port is None:
        return own
    with contextlib.closing(Scraper(f"{ports.LOOPBACK}:{triton_port}")) as scraper:
        page = scraper.page()
    running = {backend.pid for backend in heartbeat.backends(status_folder)}
    return _BACKEND_SERIES.sub(lambda line: line[0] if int(line[1]) in running else "", page) + own


def _own_series(models: Iterable[WatchedModel], *, serving: bool) -> str:
    up = GaugeMetricFamily("ctrserve_model_up", "1 while the model is served", labels=["model"])
    passed_over = GaugeMetricFamily(
        "ctrserve_version_passed_over",
        "1 while a version that should be served cannot be",
        labels=["model"],
    )
    faults = CounterMetricFamily(
        "ctrserve_model_faults", "Faults for which the model was unloaded", labels=["model"]
    )
    for model in models:
        up.add_metric([model.name], serving and bool(model.versions))
        passed_over.add_metric([model.name], model.passes_over)
        faults.add_metric([model.name], model.fault_count)
    return generate_latest(_Families([up, passed_over, faults])).decode()


@dataclass(frozen=True)
class _Families(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class MetricsPort(ThreadingTCPServer):
    """An HTTP server for the page that `page` makes. It serves within `with`."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, settings: Settings, page: Callable[[], str]) -> None:
        self.address_family = ports.address_family(settings.host)
        self.page = page
        super().__init__((settings.host, settings.metrics_port), _Handler)

    def __enter__(self) -> Self:
        threading.Thread(
            target=self.serve_forever, args=(0.1,), name="metrics", daemon=True
        ).start()
        return self

    def __exit__(self, *_error: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: MetricsPort
    protocol_version = "HTTP/1.1"  # The load generator stays on one replica by its connection.
    disable_nagle_algorithm = True
    timeout = 600  # seconds, for an idle connection

    def do_GET(self) -> None:
        if urlsplit(self.path).path.rstrip("/") != "/metrics":
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        try:
            body = self.server.page().encode()
        except Error as error:
            self.send_error(HTTPStatus.BAD_GATEWAY, explain=str(error))
            return
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", _CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The caller has left.
            super().handle()

    def log_message(self, *_arguments: Any) -> None:
        """Keep scrapes out of the log."""
