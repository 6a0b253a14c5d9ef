"""Following a version's deltas: applying the new ones, and reporting what is wrong."""

import logging
import time
from collections.abc import Callable

from embedding_backend.base.errors import Error, FormatError, StoreError
from embedding_backend.store.base import BaseStore
from embedding_backend.store.overlay import Overlay

log = logging.getLogger(__name__)

RETRY_SECONDS = 10  # a fault may pass with no change to the files: a lack of memory, for one


class DeltaPoller:
    """Builds the overlay of a version's deltas as they are published.

    After a fault it stays at the last good state. Only one `poll` may run at a time.
    """

    def __init__(self, store: BaseStore) -> None:
        self._history = store.history()
        self._overlay = Overlay(store.schema)
        self._mark = self._history.start
        self._seen: object = None  # what the last poll found; while it is the same, nothing is read
        self._starting = True
        self.fault: str | None = None  # why the state applied is not what the folder should give

    def poll(self, apply: Callable[[Overlay, int], None]) -> None:
        """Call `apply(overlay, delta)` if there is a new good state, and update `fault`.

        Unless something has changed, this costs a few `stat` calls, and one call to a remote store.
        """
        number = self._mark.number
        fault = None
        try:
            before = self._seen
            self._seen = None  # If the next line fails, the next poll reads the deltas again.
            fingerprint = self._history.poll(number)
            retry_period = time.monotonic() // RETRY_SECONDS if self.fault else None
            self._seen = (fingerprint, retry_period)
            if self._seen == before:
                return
            self._advance(apply)
        except StoreError as error:
            if self._starting:  # the last good state is not known, and may be far ahead
                raise
            fault = str(error)
        except (Error, OSError) as error:
            fault = str(error)
        except MemoryError:
            fault = "the deltas do not fit in memory; fold them in with `ctrserve compact`"
        except Exception as error:  # Such as a GPU's. A server must report it and keep polling.
            fault = f"the deltas could not be applied: {error!r}"
        if self._mark.number != number:
            log.info("delta %d is applied", self._mark.number)
        if fault and fault != self.fault:
            log.warning("warning: %s. The tables stay at delta %d", fault, self._mark.number)
        self.fault = fault
        self._starting = False

    def _advance(self, apply: Callable[[Overlay, int], None]) -> None:
        """Apply every good delta that follows the current one, and then raise any fault."""
        history, overlay, mark = self._history, self._overlay, self._mark
        # If deltas were removed and their numbers used again, do as a restart would.
        replaced = mark.number > 0 and history.summary(mark.number).mark != mark
        if replaced:
            overlay, mark = Overlay(overlay.schema), history.start
        deltas = []
        fault = None
        try:
            for summary in history.summaries(mark):
                deltas.append(history.changes(summary))
                mark = summary.mark
        except (FormatError, OSError) as error:
            fault = error
        if deltas and mark.number >= self._mark.number:
            overlay = overlay.updated(deltas)
            apply(overlay, mark.number)
            self._overlay, self._mark = overlay, mark
        if fault:
            raise fault
