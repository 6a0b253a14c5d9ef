"""Keep a copy of a model repository in S3-compatible storage: its versions, deltas and pins.

A bucket has no rename, so its newest version may be an upload in progress. A version counts only
once every file that its manifest lists is there at full size, and its checksums are right.
"""

import argparse
import signal
import sys
import time
from pathlib import Path

from embedding_backend.base.errors import Error
from serving.deploy.mirror import KEPT_VERSIONS, KEPT_VERSIONS_WITHOUT_TABLES, Mirror


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m serving.deploy.fetch", description=__doc__)
    parser.add_argument("url", metavar="s3://BUCKET/PREFIX")
    parser.add_argument("repository", type=Path, metavar="REPO")
    parser.add_argument("--endpoint", metavar="URL", help="for storage other than Amazon's")
    parser.add_argument(
        "--every", type=int, metavar="SECONDS", help="keep following, and only log what fails"
    )
    parser.add_argument(
        "--no-tables", action="store_true", help="leave out the rows, for a server with a store"
    )
    parser.add_argument(
        "--keep",
        type=int,
        metavar="N",
        help=f"how many of each model's newest versions to copy (default: {KEPT_VERSIONS}, "
        f"or {KEPT_VERSIONS_WITHOUT_TABLES} with --no-tables)",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="NAME[/NUMBER]",
        help="copy just this model or version; may be repeated",
    )
    arguments = parser.parse_args()
    for flag, count in (("--every", arguments.every), ("--keep", arguments.keep)):
        if count is not None and count < 1:
            parser.error(f"{flag} must be 1 or more")
    # A container's first process ignores a signal that it has no handler for. SIGTERM is the
    # normal end of following, but it cuts a single pass short.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0 if arguments.every else 143))
    try:
        mirror = Mirror(
            arguments.url,
            arguments.repository,
            arguments.endpoint,
            tables=not arguments.no_tables,
            keep=arguments.keep,
            only=arguments.only,
        )
        while arguments.every:
            for fault in mirror.update():
                mirror.print_once(f"warning: {fault}")
            time.sleep(arguments.every)
        if faults := mirror.update():
            raise faults[0]
    except Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
