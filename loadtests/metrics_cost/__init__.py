"""What the metrics cost a real server: `python -m loadtests.metrics_cost`."""

# The benchmark and the backend both map this file of float64 fields, in the version's folder.
SHARED_FILE = "shared_fields"
FIELD_COUNT = 4
ENABLED = 0  # set by the benchmark, to switch the metrics on
FLUSHING = 1  # set by the backend while it sends its metrics to Triton
RECORD_SECONDS = 2  # the time that batches have spent in recording metrics
THREAD_SECONDS = 3  # the CPU time of the metrics thread
