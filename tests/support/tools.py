"""Programs that the tests need, fetched once from conda-forge into .tools/."""

import asyncio
import fcntl
import hashlib
import shutil
from pathlib import Path

import rattler

TOOLS = Path(__file__).resolve().parents[2] / ".tools"


def conda_bin(*packages):
    """The folder that holds the programs of these packages, such as "valkey-server=9"."""
    digest = hashlib.sha256(" ".join(sorted(packages)).encode()).hexdigest()[:8]
    prefix = TOOLS / f"{packages[0].partition('=')[0]}-{digest}"
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / f"{prefix.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test processes run side by side
        # Packages record their prefix, so it cannot be filled aside and renamed.
        if not (prefix / ".complete").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            asyncio.run(_install(packages, prefix))
            (prefix / ".complete").touch()
    return prefix / "bin"


async def _install(packages, prefix):
    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(TOOLS / "cache" / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, TOOLS / "cache" / "packages", show_progress=False)
