"""One model instance's engine, and the threads that apply its deltas and save its hot set."""

import logging
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from embedding_backend.base.resources import cpu_limit
from embedding_backend.remote.client.url import STORE
from serving.protocol.options import ModelOptions, parse_parameters
from serving.protocol.settings import MAX_ROWS, config_parameters, instance_count, instances_on_gpu
from serving.protocol.status import status_folder, stop_notice
from serving.scoring.engine import Engine

log = logging.getLogger(__name__)

HOT_SET_SECONDS = 300  # between saves, since a new replica starts while the old ones still run
NOTICE_SECONDS = 0.25  # between looks for the supervisor's notice of a stop
DELTA_SECONDS = 0.2  # between polls for a new delta


def model_options(args: Mapping[str, str], config: dict[str, Any]) -> ModelOptions:
    """Make an instance's options from the arguments and the config that Triton gives it."""
    instances = instance_count(config)
    options = parse_parameters(
        config_parameters(config),
        instances=instances,
        instances_on_gpu=instances_on_gpu(config, int(args["model_instance_device_id"])) or None,
        # A model with shared inputs takes many rows, although Triton does not batch it.
        warm_rows=min(config["max_batch_size"] or MAX_ROWS, MAX_ROWS),
        threads=max(1, cpu_limit() // instances),
        store=os.environ.get(STORE) or None,
    )
    if options.hot_sets:
        return replace(options, hot_set=Path(options.hot_sets, f"{args['model_name']}.npz"))
    return options


class Instance:
    """A loaded engine that is kept up to date until `close`. `args` are Triton's."""

    def __init__(self, args: Mapping[str, str], options: ModelOptions) -> None:
        on_gpu = args["model_instance_kind"] == "GPU"
        self.engine = Engine.load_with_options(
            Path(args["model_repository"], args["model_version"]),
            f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu",
            options,
        )
        self.engine.tables.expect_deltas()
        self._hot_set = options.hot_set
        self._closing = threading.Event()
        self._threads = [
            threading.Thread(target=self._keep_saving, name="hot set", daemon=True),
            threading.Thread(target=self._keep_polling, name="deltas", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join()

    def _keep_polling(self) -> None:
        while not self._closing.wait(DELTA_SECONDS):
            self.engine.tables.refresh()

    def _keep_saving(self) -> None:
        """Save the hot set now and then, when the version is unloaded, and before a stop."""
        folder, saved, closing = status_folder(), time.monotonic(), False
        notice = folder and stop_notice(folder, os.getpid())
        while not closing:
            closing = self._closing.wait(NOTICE_SECONDS)
            if notice and notice.exists():
                self._save()
                notice.unlink(missing_ok=True)
            elif closing or time.monotonic() - saved >= HOT_SET_SECONDS:
                self._save()
                saved = time.monotonic()

    def _save(self) -> None:
        try:
            if self._hot_set is not None:
                self.engine.tables.save_hot_set(self._hot_set)
        except OSError as error:
            log.warning("the hot set was not saved to %s: %s", self._hot_set, error.strerror)
