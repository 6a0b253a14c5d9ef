"""What the metrics cost a real server: `python -m loadtests.metrics_cost`."""

# The benchmark and the backend share a float64 file of these slots, in the version's folder.
BOARD = "board"
SLOTS = 4
ENABLED, FLUSHING, RECORD_SECONDS, THREAD_SECONDS = range(SLOTS)
