"""A batch that is asleep is told from one that is merely long."""

import time

from serving.protocol import heartbeat


def test_a_sleeping_batch_is_a_fault_and_a_busy_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(heartbeat, "IDLE_SILENCE_SECONDS", 0.5)
    beating = heartbeat.Heartbeat(tmp_path, "m", 2)
    try:
        with beating:
            end = time.monotonic() + 1
            while time.monotonic() < end:
                pass
            assert heartbeat.faults(tmp_path) == []
            for _ in range(20):
                time.sleep(1)
                if found := heartbeat.faults(tmp_path):
                    break
        (backend,) = found
        assert (backend.model, backend.version) == ("m", 2)
        assert backend.fault == "has failed: a batch is hung, using neither CPU nor disk"
    finally:
        beating.close()
