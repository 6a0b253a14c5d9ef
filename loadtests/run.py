"""Locust with this package's locustfile, wherever that is installed."""

import loadtests.generator.extra  # isort: split

import sys
from pathlib import Path

import locust.main

LOCUSTFILE = Path(loadtests.__file__).with_name("locustfile.py")

if __name__ == "__main__":
    sys.argv.insert(1, f"--locustfile={LOCUSTFILE}")
    locust.main.main()  # type: ignore[no-untyped-call]
