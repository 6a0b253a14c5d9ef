"""One worker's open loop: each request leaves when it is due, whatever the others are doing."""

import logging
import time
from typing import Any

import gevent
import numpy as np
from gevent.pool import Pool

from embedding_backend.base.errors import Error
from loadtests.generator.connections import MAX_IN_FLIGHT, TritonConnection
from loadtests.generator.outcome import Tally
from loadtests.generator.replies import WrongReply
from loadtests.generator.schedule import Schedule, arrivals
from loadtests.generator.targets import open_target
from loadtests.generator.wire import Tensors
from loadtests.generator.workload import Workload

_MAX_CAUSES = 20  # a message may hold a request's id, and so never repeat


class _Notes(logging.Handler):
    """What a log's readers report, which is kept so that the master says it once for all."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        for name in ("serving.logs", "loadtests.generator.replay"):
            logger = logging.getLogger(name)
            logger.setLevel(logging.INFO)
            logger.handlers, logger.propagate = [self], False

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


class Sender:
    """One worker's source of load. Making it loads the traffic, and tries one request."""

    def __init__(
        self,
        connection: TritonConnection,
        workload: Workload,
        worker: int,
        workers: int,
        request_event: Any,
    ) -> None:
        self._connection, self._workload = connection, workload
        self._request_event = request_event  # locust's, which feeds its own statistics
        self.target = open_target(connection.config(), workload)
        self.notes = _Notes().lines
        # This runs on a thread, so that heartbeats go on while a large log or index is read.
        traffic = gevent.get_hub().threadpool.apply(self._open_traffic, (worker, workers))
        if isinstance(traffic, Exception):
            raise traffic
        self._traffic = traffic
        self._rng = np.random.default_rng([workload.seed, worker, 1])
        self._requests_sent = 0
        # Traffic that the model refuses is a mistake in the options, not a finding.
        self._infer(self._traffic(workload.row_range[1], time.time()), timeout=60)

    def run(self, schedule: Schedule) -> Tally:
        """Send each request of a schedule when it is due, and wait for all the replies."""
        tally, in_flight = Tally(), Pool()
        start, cpu = time.perf_counter(), time.process_time()
        least, most = self._workload.row_range
        try:
            for offset in arrivals(schedule, self._rng):
                due = start + offset
                if (lag := time.perf_counter() - due) > schedule.max_lag:
                    tally.lags.append(lag)
                    tally.skipped += 1
                    if tally.skipped % 1000 == 0:
                        gevent.sleep(0)  # replies and heartbeats still need their turn
                    continue
                # Traffic is given the wall time, so that all workers' hot ids drift together.
                tensors = self._traffic(int(self._rng.integers(least, most + 1)), time.time())
                gevent.sleep(max(0, due - time.perf_counter()))
                if len(in_flight) < MAX_IN_FLIGHT:
                    in_flight.spawn(self._send, tensors, due, schedule.timeout, tally)
                else:
                    self._record(tally, due, Error(f"{MAX_IN_FLIGHT} requests were unanswered"))
                gevent.sleep(0)  # let it leave before the next is drawn
            in_flight.join()
        finally:
            in_flight.kill()
        tally.seconds = time.perf_counter() - start
        tally.cpu = (time.process_time() - cpu) / max(tally.seconds, schedule.seconds)
        return tally

    def _open_traffic(self, worker: int, workers: int) -> Any:
        """Return this worker's traffic, or the error that kept it from opening."""
        try:
            return self.target.open_traffic(worker, workers)
        except (Error, OSError) as error:  # gevent would print a traceback for a raised one
            return error

    def _infer(self, tensors: Tensors, timeout: float) -> tuple[int, int]:
        """Send one request, and check its reply. Returns its numbers of rows and of ids."""
        self._requests_sent += 1
        request_id = str(self._requests_sent)
        reply = self._connection.infer(request_id, tensors, self.target.outputs, timeout)
        return self.target.check(tensors, request_id, reply)

    def _send(self, tensors: Tensors, due: float, timeout: float, tally: Tally) -> None:
        tally.lags.append(max(0, time.perf_counter() - due))
        try:
            rows, ids = self._infer(tensors, timeout)
        except Exception as error:  # whatever the cause, the request must count as failed
            self._record(tally, due, error)
        else:
            tally.rows += rows
            tally.ids += ids
            self._record(tally, due, None)

    def _record(self, tally: Tally, due: float, error: Exception | None) -> None:
        """Count a request that has ended, in the tally and in locust's statistics."""
        latency = time.perf_counter() - due
        if error is None:
            tally.latencies.append(latency)
        else:
            if isinstance(error, WrongReply):
                tally.wrong += 1
            cause = str(error) or repr(error)
            if cause not in tally.errors and len(tally.errors) >= _MAX_CAUSES:
                cause = "other causes"
            tally.errors[cause] = tally.errors.get(cause, 0) + 1
        self._request_event.fire(
            request_type=self._workload.protocol,
            name=self._workload.model,
            response_time=1000 * latency,
            response_length=0,
            exception=error,
        )
