"""A steady, checked load through version swaps and large deltas; or overload; or faults.

It makes its own model and server on loopback. Requests go out on a schedule, and latency counts
from the time that each was due. Every reply is compared with the state that it names.
"""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from embedding_backend.base.errors import Error
from loadtests.soak.faults import faults
from loadtests.soak.overload import overload
from loadtests.soak.steady import soak


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15, help="default: %(default)s")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--overload", action="store_true", help="measure that instead; a minute")
    instead.add_argument("--faults", action="store_true", help="kill one of two models instead")
    arguments = parser.parse_args()
    if not 0 < arguments.minutes <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped
    try:
        with tempfile.TemporaryDirectory(prefix="ctrserve-soak-") as name:
            folder = Path(name)
            if arguments.overload:
                passed = overload(folder)
            elif arguments.faults:
                passed = faults(folder)
            else:
                passed = soak(folder, arguments.minutes)
    except Error as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
