"""Finding a version's place in its model, whatever name it was given by."""

from pathlib import Path


def numbered(version: Path) -> Path:
    """Return a version as REPO/NAME/<number>, even if `.` or a link like `current` named it."""
    return version if version.name.isdigit() else version.resolve()
