"""Install, update, upgrade and uninstall the chart under load, and count what callers lose."""

import argparse
import shutil
import sys
import time
from collections.abc import Callable

from loadtests.cluster.namespace import CheckFailed, own_namespace
from loadtests.cluster.release import Driver, Options, Release

_LINE = "{:<22}{:>9}{:>10}{:>8}{:>7}"


def _run_steps(release: Release, driver: Driver) -> int:
    """Print a line for each step, and return how many replies failed or were wrong."""
    lost = 0

    def step(name: str, action: Callable[[], None] = lambda: None, in_pod: str = "") -> None:
        nonlocal lost
        started = time.monotonic()
        action()
        tally = driver.ask(in_pod) if in_pod else {}
        counts = (tally.get(key, "") for key in ("requests", "failed", "wrong"))
        print(_LINE.format(name, f"{time.monotonic() - started:.0f}", *counts), flush=True)
        for cause, count in tally.get("causes", {}).items():
            print(f"  {count} x {cause}")
        lost += tally.get("failed", 0) + tally.get("wrong", 0)

    print(_LINE.format("step", "seconds", "requests", "failed", "wrong"), flush=True)
    step("install", release.install)
    step("helm test", release.test, "start")
    step("steady load", in_pod="count")
    step("a new model version", in_pod="version")
    step("a delta", in_pod="delta")
    step("a rolling upgrade", release.upgrade, "count")
    step("each pod's deletion", release.delete_each_pod, "count")
    step("a model's rollback", in_pod="rollback")
    step("helm rollback", release.roll_back, "last")
    step("uninstall", release.uninstall)
    return lost


def _options() -> Options:
    parser = argparse.ArgumentParser(prog="make cluster-check", description=__doc__)
    parser.add_argument("--image", required=True, metavar="REPOSITORY:TAG")
    parser.add_argument("--s3-url", default="", help="s3://BUCKET[/PREFIX], in place of a volume")
    parser.add_argument("--s3-endpoint", default="", help="for storage other than Amazon's")
    parser.add_argument("--storage-class", default="", help="for the volume")
    options = Options(**vars(parser.parse_args()))
    if ":" not in options.image.rpartition("/")[2]:
        sys.exit("error: give the image to check, as IMAGE=REPOSITORY:TAG")
    if options.s3_url and not options.s3_url.startswith("s3://"):
        sys.exit(f"error: S3_URL must be s3://BUCKET[/PREFIX], not {options.s3_url!r}")
    if missing := [program for program in ("kubectl", "helm") if not shutil.which(program)]:
        sys.exit(f"error: this needs {' and '.join(missing)} on PATH")
    return options


def main() -> None:
    options = _options()
    try:
        with own_namespace() as namespace:
            print(f"In the namespace {namespace.name}, with {options.image}:", flush=True)
            release = Release(namespace, options)
            with release.driver() as driver:
                lost = _run_steps(release, driver)
    except CheckFailed as failure:
        sys.exit(f"error: {failure}")
    if lost:
        sys.exit(f"error: {lost} replies failed or were wrong")
    print("No reply failed or was wrong.")


if __name__ == "__main__":
    main()
