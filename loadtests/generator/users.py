"""The locust users. Each worker runs one, which obeys the master's orders with an open loop."""

import contextlib
from dataclasses import asdict
from typing import Any

from gevent.queue import Queue
from locust import User, task
from locust.env import Environment

from embedding_backend.base.errors import Error
from loadtests.generator.links import GrpcLink, HttpLink, Link
from loadtests.generator.schedule import Schedule
from loadtests.generator.sender import Sender
from loadtests.generator.workload import Workload

ORDER, ANSWER = "ctrserve_order", "ctrserve_answer"

_orders = Queue()


def accept_orders(environment: Environment) -> None:
    assert environment.runner is not None
    environment.runner.register_message(ORDER, lambda msg, **_: _orders.put(msg.data))


class _OpenLoopUser(User):
    abstract = True
    link_class: type[Link]

    @task
    def obey(self) -> None:
        """The first order names the workload; each later one is a plan."""
        order = _orders.get()
        try:
            workload = Workload(**order["workload"])
            with contextlib.closing(self.link_class(workload.url, workload.model)) as link:
                event = self.environment.events.request
                sender = Sender(link, workload, order["worker"], order["workers"], event)
                self._answer({})
                for plan in _orders:
                    self._answer(asdict(sender.run(Schedule(**plan))))
        except (Error, OSError) as error:
            self._answer({"error": str(error)})
        except Exception as error:  # a bug: the master must not wait, and locust logs the rest
            self._answer({"error": f"a worker failed: {error!r}"})
            raise

    def on_stop(self) -> None:
        while not _orders.empty():
            _orders.get()

    def _answer(self, answer: dict[str, Any]) -> None:
        self.environment.runner.send_message(ANSWER, answer)


class HttpUser(_OpenLoopUser):
    link_class = HttpLink


class GrpcUser(_OpenLoopUser):
    link_class = GrpcLink


USERS: dict[str, type[User]] = {"http": HttpUser, "grpc": GrpcUser}
