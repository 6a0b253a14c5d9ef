"""The master's side of a run, which shares a schedule among workers and gathers their tallies."""

import time
from dataclasses import asdict, replace
from typing import Any

import gevent
import locust.runners
from locust.runners import MasterRunner, Runner

from embedding_backend.base.errors import Error, InputError
from loadtests.generator.outcome import Outcome, Tally, combine
from loadtests.generator.schedule import Schedule
from loadtests.generator.users import ANSWER, ORDER
from loadtests.generator.workload import Workload

_PREPARE_SECONDS = 1800  # reading the ids of large tables
_SLACK_SECONDS = 60
# Locust ends a test after 3 s of silence, but an overloaded worker needs longer to report its lag.
_SILENT_SECONDS = 20


class Driver:
    """The giver of orders to a master's workers, or to one process that is master and worker."""

    workload: Workload
    notes: list[str]  # on how the log was read

    def __init__(self, runner: Runner) -> None:
        locust.runners.HEARTBEAT_LIVENESS = _SILENT_SECONDS
        self._runner = runner
        self._workers: list[str | None] = []
        self._answers: list[dict[str, Any]] = []
        runner.register_message(ANSWER, lambda msg, **_: self._answers.append(msg.data))

    def workers(self) -> list[str | None]:
        """Return the connected workers' ids; a lone process has one worker, whose id is None."""
        if not isinstance(self._runner, MasterRunner):
            return [None]
        clients = self._runner.clients
        return [client.id for client in (*clients.ready, *clients.spawning, *clients.running)]

    def prepare(self, workload: Workload) -> None:
        """Have each worker's user connect, load its traffic and try one request.

        This sets `self.workload`, which then tells the kind of model, and `self.notes`.
        """
        self._workers = self.workers()
        if workload.log_is_pipe and len(self._workers) > 1:
            raise InputError(f"--log {workload.log} is a pipe, which only one worker can read")
        shared = {"workload": asdict(workload), "workers": len(self._workers)}
        orders = [{**shared, "worker": n} for n in range(len(self._workers))]
        answer = self._order(orders, _PREPARE_SECONDS)[0]
        self.workload, self.notes = replace(workload, kind=answer["kind"]), answer["notes"]

    def run(self, schedule: Schedule) -> Outcome:
        """Have each worker send an equal share of the schedule, and combine their tallies."""
        share = asdict(replace(schedule, rate=schedule.rate / len(self._workers)))
        limit = schedule.seconds + schedule.max_lag + schedule.timeout + _SLACK_SECONDS
        answers = self._order([share] * len(self._workers), limit)
        return combine(schedule, [Tally(**answer) for answer in answers])

    def _order(self, orders: list[dict[str, Any]], seconds: float) -> list[dict[str, Any]]:
        """Send each worker its order, and wait up to `seconds` for all the answers."""
        self._answers = []
        for worker, order in zip(self._workers, orders, strict=True):
            self._runner.send_message(ORDER, order, worker)
        deadline = time.monotonic() + seconds
        while len(self._answers) < len(orders):
            if not set(self._workers) <= set(self.workers()):
                raise Error("a locust worker stopped during the run")
            if time.monotonic() > deadline:
                raise Error(f"a locust worker gave no answer in {seconds:.0f} s")
            gevent.sleep(0.02)
        for answer in self._answers:
            if "error" in answer:
                raise Error(answer["error"])
        return self._answers
