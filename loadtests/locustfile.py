"""Open-loop load at a constant, ramping or spiking rate; see docs/load-testing.md.

ctrserve loadtest run --headless --url 127.0.0.1:8001 --model demo --rate 100
"""

import argparse
import logging
from typing import Any

from locust import LoadTestShape, User, events
from locust.env import Environment
from locust.runners import MasterRunner, WorkerRunner

from embedding_backend.base.errors import Error
from loadtests.generator.driver import Driver
from loadtests.generator.report import EXIT_ERROR, EXIT_STATUS
from loadtests.generator.schedule import SHAPES, Schedule
from loadtests.generator.users import USERS, GrpcUser, HttpUser, accept_orders
from loadtests.generator.workload import Workload, add_option, add_workload_options, between

__all__ = ["GrpcUser", "HttpUser", "OpenLoop"]  # what locust looks for

log = logging.getLogger("ctrserve")


class OpenLoop(LoadTestShape):
    """A load shape that starts one user on each worker, and then runs the schedule.

    The request rate comes from the schedule, and not from the number of users.
    """

    driver: Driver
    _spawned = False

    def reset_time(self) -> None:
        self._spawned = False

    def tick(self) -> tuple[int, float, list[type[User]]] | None:
        """Start the users at locust's first call. At the second, run the load and end the test."""
        assert self.runner is not None
        environment = self.runner.environment
        options = environment.parsed_options
        assert options is not None
        try:
            workload = Workload.from_options(environment.host or "", options)
            if not self._spawned:
                self._spawned = True
                workers = len(self.driver.workers())
                environment.process_exit_code = EXIT_ERROR  # until the run has ended
                return workers, workers, [USERS[workload.protocol]]
            self.driver.prepare(workload)
            for note in self.driver.notes:
                log.info("%s", note)
            log.info("Testing %s.", self.driver.workload)
            schedule = Schedule(options.rate, options.seconds, options.p99_ms, options.shape)
            outcome = self.driver.run(schedule)
        except Error as error:
            log.error("%s", error)
            environment.process_exit_code = EXIT_ERROR
            return None
        environment.process_exit_code = EXIT_STATUS[outcome.verdict]
        level = logging.ERROR if environment.process_exit_code else logging.INFO
        log.log(level, "%s: %s", outcome.verdict, outcome.explanation())
        return None


def _add_options(parser: argparse.ArgumentParser) -> None:
    # Locust's own default is every interface, and neither port asks who is calling.
    parser.set_defaults(master_bind_host="127.0.0.1", web_host="127.0.0.1")
    parser.add_argument("--url", dest="host", metavar="HOST:PORT", help="the server, as for -H")
    add_workload_options(parser)
    parser.add_argument("--shape", choices=list(SHAPES), default="constant", help="of the rate")
    add_option(parser, "--rate", "N", between(0.1, 1e6), 100.0, "requests a second, at the peak")
    add_option(parser, "--seconds", "N", between(0.1), 60.0, "the length of the run")
    add_option(parser, "--p99-ms", "N", between(0.001), 1000.0, "the latency target")


def _connect(environment: Environment, **_: Any) -> None:
    """Make this process take orders, give them, or both, according to its kind of runner."""
    if environment.runner is None:
        return
    if not isinstance(environment.runner, MasterRunner):
        accept_orders(environment)
    if not isinstance(environment.runner, WorkerRunner):
        OpenLoop.driver = Driver(environment.runner)


_events: Any = events  # locust does not annotate its hooks
_events.init_command_line_parser.add_listener(_add_options)
_events.init.add_listener(_connect)
