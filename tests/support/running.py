"""The logs of the servers that tests have running. A failure shows them."""

RUNNING_LOGS = set()
