"""The locust users. Each worker runs one, which obeys the master's orders with an open loop."""

import contextlib
from dataclasses import asdict
from typing import Any

from gevent.queue import Queue
from locust import User, task
from locust.env import Environment

from embedding_backend.base.errors import Error
from loadtests.generator.connections import GrpcConnection, HttpConnection, TritonConnection
from loadtests.generator.schedule import Schedule
from loadtests.generator.sender import Sender
from loadtests.generator.workload import Workload

ORDER, ANSWER = "ctrserve_order", "ctrserve_answer"

_orders = Queue()


def accept_orders(environment: Environment) -> None:
    """Queue the master's orders for this worker's user."""
    assert environment.runner is not None
    environment.runner.register_message(ORDER, lambda msg, **_: _orders.put(msg.data))


class _OpenLoopUser(User):
    """A user that sends a worker's whole share of the load, over one connection."""

    abstract = True
    connection_class: type[TritonConnection]

    @task
    def obey(self) -> None:
        """Carry out the master's orders: first a workload, and then any number of schedules."""
        order = _orders.get()
        try:
            workload = Workload(**order["workload"])
            connection = self.connection_class(workload.url, workload.model)
            with contextlib.closing(connection):
                event = self.environment.events.request
                sender = Sender(connection, workload, order["worker"], order["workers"], event)
                self._answer({"kind": sender.target.kind, "notes": sender.notes})
                for schedule in _orders:
                    self._answer(asdict(sender.run(Schedule(**schedule))))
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
    connection_class = HttpConnection


class GrpcUser(_OpenLoopUser):
    connection_class = GrpcConnection


USERS: dict[str, type[User]] = {"http": HttpUser, "grpc": GrpcUser}
