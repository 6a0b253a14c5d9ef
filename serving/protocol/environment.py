"""The environment variables of a server, for the settings that only a deployment needs."""

STATUS_DIR = "CTRSERVE_STATUS_DIR"  # the folder that `status` describes
METRICS_ADDRESS = "CTRSERVE_METRICS_ADDRESS"  # set by the supervisor, for its backends

START_SECONDS = "CTRSERVE_START_SECONDS"
STALL_SECONDS = "CTRSERVE_STALL_SECONDS"
STORE_WAIT_SECONDS = "CTRSERVE_STORE_WAIT_SECONDS"
GRPC_CONNECTION_SECONDS = "CTRSERVE_GRPC_CONNECTION_SECONDS"
