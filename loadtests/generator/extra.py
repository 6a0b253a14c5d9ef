"""Locust, or a message if it is missing. Import this first, since locust patches sockets."""

import sys
import warnings

try:
    # Locust turns on warnings about its own imports, so a filter would not hide them.
    with warnings.catch_warnings(record=True):
        import locust  # noqa: F401
except ModuleNotFoundError as error:
    print(
        f"error: load tests need {error.name}, which comes with the extra `loadtest`: install "
        "ctrserve again with it, as in pip install '.[loadtest]', or pip install locust",
        file=sys.stderr,
    )
    sys.exit(2)  # the status of a test that could not run
