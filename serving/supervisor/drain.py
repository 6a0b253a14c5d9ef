"""Waiting for a stopping server to answer what it has taken, after which Triton is killed.

Triton's own way to stop will not do. It waits for every idle HTTP connection to close, and version
2.51 then unloads the models with its gRPC port still open, so that callers get NOT_FOUND, which
nobody retries. Refusing requests meanwhile is no better, since a retry takes the same connection.

So Triton serves on until the requests that were queued or running at the start have their replies.
Later ones that are unanswered by then lose their connections, which sends a retry elsewhere.
"""

import collections
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path

from embedding_backend.base.errors import Error
from serving.protocol import heartbeat, status
from serving.protocol.metrics_page import Scraper
from serving.supervisor import ports

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_REPLY_SECONDS = 0.3  # from the end of a batch until its replies are in their sockets
_FAULT_SECONDS = 2 * heartbeat.BEAT_SECONDS  # for which a backend's fault must last
_FULL_SOCKET_BYTES = 16 << 10  # With so many unsent, Triton may be holding more of a reply.
_QUEUED = "nv_inference_pending_request_count"
_ANSWERED = ("nv_inference_request_success", "nv_inference_request_failure")

_Counts = collections.Counter[tuple[str, int]]  # of requests, by model and version


class Drain:
    """One stop of a ready Triton. `served` lists each model's versions."""

    def __init__(
        self,
        status_folder: Path,
        stall_seconds: float,
        metrics_port: int,
        request_ports: Collection[int],
        served: Mapping[str, Collection[int]],
    ) -> None:
        self._status_folder, self._stall_seconds = status_folder, stall_seconds
        self._metrics_port, self._request_ports, self._served = metrics_port, request_ports, served
        self._deadline = 0.0
        self._faulty_since: dict[Path, float] = {}  # by the backend's file

    def run(self, seconds: float) -> None:
        """Return once Triton can be killed with no loss, or after so many seconds."""
        self._deadline = time.monotonic() + seconds
        notices = [status.stop_notice(self._status_folder, b.pid) for b in self._sound_backends()]
        with contextlib.suppress(OSError):  # A full disk costs only the hot sets.
            for notice in notices:
                notice.touch()
        try:
            with contextlib.suppress(Error):  # Triton has ended, or the time is up.
                self._wait_for_queues()
            self._wait_for_running_batches()
            self._wait_for_large_replies()
            self._wait_for_sockets()
            self._wait_until(self._have_backends_saved)
        except TimeoutError:
            log.warning("warning: stopping after %s s, with work unfinished", seconds)
        finally:
            for notice in notices:
                notice.unlink(missing_ok=True)

    def _wait_for_queues(self) -> None:
        """Wait until the requests that are queued now have left their queues, which keep order."""
        queued = +self._count(_QUEUED)
        if not queued:
            return
        self._wait_for_running_batches()  # Their requests are neither queued nor answered.
        answered = self._count(_ANSWERED)

        def have_left() -> bool:
            still_queued, since = self._count(_QUEUED), self._count(_ANSWERED) - answered
            working = self._working_versions()
            for key in list(queued):
                if key not in working or not still_queued[key] or since[key] >= queued[key]:
                    del queued[key]
            return not queued

        self._wait_until(have_left)

    def _wait_for_running_batches(self) -> None:
        now = time.monotonic()
        self._wait_until(lambda: all(b.finished_until > now for b in self._sound_backends()))

    def _wait_for_large_replies(self) -> None:
        """Wait until the last batches' replies are wholly in their sockets.

        A socket can be empty for a moment before Triton refills it, so a full one must stay low.
        """
        written_by = time.monotonic() + _REPLY_SECONDS
        low_until: dict[tuple[str, str], float] = {}

        def are_written() -> bool:
            now = time.monotonic()
            for ends, size in ports.unsent_bytes(self._request_ports).items():
                if size >= _FULL_SOCKET_BYTES and (now < written_by or ends in low_until):
                    low_until[ends] = now + _REPLY_SECONDS
            return now >= max([written_by, *low_until.values()])

        self._wait_until(are_written)

    def _wait_for_sockets(self) -> None:
        """Wait for callers that are slow to read. Each need only catch up once."""
        behind = set(ports.unsent_bytes(self._request_ports))

        def have_caught_up() -> bool:
            behind.intersection_update(ports.unsent_bytes(self._request_ports))
            return not behind

        self._wait_until(have_caught_up)

    def _have_backends_saved(self) -> bool:
        folder = self._status_folder
        return not any(status.stop_notice(folder, b.pid).exists() for b in self._sound_backends())

    def _count(self, series: str | tuple[str, ...]) -> _Counts:
        """Sum some of Triton's series. A slow page is waited for, as its queues may be long."""
        counts, seconds = _Counts(), max(self._deadline - time.monotonic(), _POLL_SECONDS)
        address = f"{ports.LOOPBACK}:{self._metrics_port}"
        with contextlib.closing(Scraper(address, seconds)) as scraper:
            for sample in scraper.samples(series):
                key = (sample.labels["model"], int(sample.labels["version"]))
                counts[key] += int(sample.value)
        return counts

    def _working_versions(self) -> set[tuple[str, int]]:
        """Return the versions whose queues move. One that is being replaced still has backends."""
        running = self._backends()
        versions = {(model, n) for model, numbers in self._served.items() for n in numbers}
        versions |= {(backend.model, backend.version) for backend in running}
        return versions - {(backend.model, backend.version) for backend in running if backend.fault}

    def _sound_backends(self) -> list[heartbeat.Backend]:
        return [backend for backend in self._backends() if not backend.fault]

    def _backends(self) -> list[heartbeat.Backend]:
        """List the backends, with only the faults that have lasted.

        A pause of the whole machine makes every heartbeat old, until its next beat.
        """
        now = time.monotonic()
        running = heartbeat.backends(self._status_folder, self._stall_seconds)
        since = {b.file: self._faulty_since.get(b.file, now) for b in running if b.fault}
        self._faulty_since = since
        lasting = {file for file, first in since.items() if now - first >= _FAULT_SECONDS}
        return [b if b.file in lasting else replace(b, fault=None) for b in running]

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if time.monotonic() > self._deadline:
                raise TimeoutError
            time.sleep(_POLL_SECONDS)
