"""The engine of one Triton model instance, set up from its config's `parameters`."""

import logging
import os
import threading
from pathlib import Path

from embedding_backend.base.resources import cpu_limit
from embedding_backend.remote.client.url import STORE
from serving.protocol.settings import MAX_IDS_PER_ROW
from serving.repository.parameters import parse_parameters
from serving.scoring.engine import Engine

log = logging.getLogger(__name__)

HOT_SET_SECONDS = 300  # a new replica starts while the old ones still run
DELTA_SECONDS = 0.2  # between looks for a new delta


class Instance:
    def __init__(self, args: dict[str, str], parameters: dict[str, str], instances: int) -> None:
        options = parse_parameters(parameters)
        self.max_ids_per_row: int = options.pop("max_ids_per_row", MAX_IDS_PER_ROW)
        options.setdefault("threads", max(1, cpu_limit() // instances))
        store = os.environ.get(STORE) or None  # not a parameter, since any caller may read those
        self.may_default = options.pop("on_outage", "fail") == "default"
        hot_sets = options.pop("hot_sets", None)
        self._hot_set = Path(hot_sets, f"{args['model_name']}.npz") if hot_sets else None
        on_gpu = args["model_instance_kind"] == "GPU"
        self.engine = Engine.load(
            Path(args["model_repository"], args["model_version"]),
            device=f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu",
            hot_set=self._hot_set,
            instances=instances,
            store=store,
            **options,
        )
        self._closing = threading.Event()
        self.engine.tables.expect_deltas()
        self._threads = [
            threading.Thread(target=self._keep_saving, name="hot set", daemon=True),
            threading.Thread(target=self._keep_following, name="deltas", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join()

    def _keep_following(self) -> None:
        while not self._closing.wait(DELTA_SECONDS):
            self.engine.tables.refresh()

    def _keep_saving(self) -> None:
        closing = False
        while self._hot_set is not None and not closing:
            closing = self._closing.wait(HOT_SET_SECONDS)
            try:
                self.engine.tables.save_hot_set(self._hot_set)
            except OSError as error:
                log.warning("the hot set was not saved to %s: %s", self._hot_set, error.strerror)
