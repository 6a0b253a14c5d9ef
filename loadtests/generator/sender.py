"""One worker's open loop: each request leaves when it is due, whatever the others are doing."""

import time
from typing import Any

import gevent
import numpy as np
from gevent.pool import Pool

from embedding_backend.base.errors import Error
from loadtests.generator.links import MAX_IN_FLIGHT, Link
from loadtests.generator.outcome import Tally
from loadtests.generator.replies import WrongReply, check_reply
from loadtests.generator.schedule import Schedule, arrivals
from loadtests.generator.traffic import Tensors, checked_signature, open_traffic
from loadtests.generator.workload import Workload
from serving.protocol import packed

_MAX_CAUSES = 20  # a message may hold a request's id, and so never repeat


class Sender:
    def __init__(
        self, link: Link, workload: Workload, worker: int, workers: int, request_event: Any
    ) -> None:
        self._link, self._workload, self._event = link, workload, request_event
        self._signature = checked_signature(link.config(), workload)
        self._output = packed.main_output(self._signature)
        # On a thread, so that heartbeats go on while a large log or index is read.
        traffic = gevent.get_hub().threadpool.apply(self._open_traffic, (worker, workers))
        if isinstance(traffic, Exception):
            raise traffic
        self._traffic = traffic
        self._rng = np.random.default_rng([workload.seed, worker, 1])
        self._count = 0
        # Traffic that the model refuses is a mistake in the options, not a finding.
        self._ask(self._traffic(workload.row_range[1], time.time()), timeout=60)

    def run(self, plan: Schedule) -> Tally:
        tally, in_flight = Tally(), Pool()
        start, cpu = time.perf_counter(), time.process_time()
        least, most = self._workload.row_range
        try:
            for offset in arrivals(plan, self._rng):
                due = start + offset
                if (lag := time.perf_counter() - due) > plan.patience:
                    tally.lags.append(lag)
                    tally.skipped += 1
                    if tally.skipped % 1000 == 0:
                        gevent.sleep(0)  # replies and heartbeats still need their turn
                    continue
                # Wall time, so that workers drift together.
                tensors = self._traffic(int(self._rng.integers(least, most + 1)), time.time())
                gevent.sleep(max(0, due - time.perf_counter()))
                if len(in_flight) < MAX_IN_FLIGHT:
                    in_flight.spawn(self._send, tensors, due, plan.timeout, tally)
                else:
                    self._note(tally, due, Error(f"{MAX_IN_FLIGHT} requests were unanswered"))
                gevent.sleep(0)  # let it leave before the next is drawn
            in_flight.join()
        finally:
            in_flight.kill()
        tally.seconds = time.perf_counter() - start
        tally.cpu = (time.process_time() - cpu) / max(tally.seconds, plan.seconds)
        return tally

    def _open_traffic(self, worker: int, workers: int) -> Any:
        try:
            return open_traffic(self._workload, self._signature, worker, workers)
        except (Error, OSError) as error:  # gevent would print a traceback for a raised one
            return error

    def _ask(self, tensors: Tensors, timeout: float) -> None:
        self._count += 1
        request_id = str(self._count)
        reply = self._link.infer(request_id, tensors, self._output, timeout)
        check_reply(self._signature, reply, request_id, len(tensors[packed.IDS]))

    def _send(self, tensors: Tensors, due: float, timeout: float, tally: Tally) -> None:
        tally.lags.append(max(0, time.perf_counter() - due))
        try:
            self._ask(tensors, timeout)
        except Exception as error:  # whatever the cause, the request must count as failed
            self._note(tally, due, error)
        else:
            tally.rows += len(tensors[packed.IDS])
            tally.ids += tensors[packed.IDS].size
            self._note(tally, due, None)

    def _note(self, tally: Tally, due: float, error: Exception | None) -> None:
        latency = time.perf_counter() - due
        if error is None:
            tally.latencies.append(latency)
        else:
            tally.wrong += isinstance(error, WrongReply)
            cause = str(error) or repr(error)
            if cause not in tally.errors and len(tally.errors) >= _MAX_CAUSES:
                cause = "other causes"
            tally.errors[cause] = tally.errors.get(cause, 0) + 1
        self._event.fire(
            request_type=self._workload.protocol,
            name=self._workload.model,
            response_time=1000 * latency,
            response_length=0,
            exception=error,
        )
