"""The status folder, in which a server's processes leave records for each other.

| file | written by | read by | says |
| models.json | the supervisor | probes, the copy from S3 | which versions are being served |
| lacking.json | the supervisor | the readiness probe | which models it has never served |
| PID.failed | a backend | the supervisor | why a version did not load |
| PID.stop | the supervisor | a backend | to save its hot set, and then remove this file |
| PID-*.beat | a backend | the supervisor, probes | that it is making progress; see `heartbeat` |

Probes import this module, so it uses the standard library only.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from embedding_backend.base.errors import FormatError, InputError, StoreError
from embedding_backend.base.files import atomic_write
from serving.protocol.environment import STATUS_DIR

_SERVED_MODELS = "models.json"
_LACKING_MODELS = "lacking.json"
_FAILED = ".failed"


@dataclass(frozen=True)
class LoadFailure:
    """Why a model did not load."""

    model: str
    version: int | None  # None if no one version is the cause
    cause: str
    store_fault: bool = False  # whether the remote store failed
    # Whether the files or the config are at fault, so that another try would fail in the same way.
    lasting: bool = False

    def __str__(self) -> str:
        version = "" if self.version is None else f" version {self.version}"
        return f"model {self.model}{version} did not load: {self.cause.rstrip('.')}"


def status_folder() -> Path | None:
    folder = os.environ.get(STATUS_DIR)
    return Path(folder).absolute() if folder else None


def served_versions(folder: Path | None) -> dict[str, list[int]] | None:
    """Each model's served versions, or None while the server is loading, restarting or stopped."""
    try:
        return None if folder is None else dict(json.loads((folder / _SERVED_MODELS).read_bytes()))
    except FileNotFoundError:
        return None


def lacking_models(folder: Path) -> list[str]:
    """The models that were in the repository when the server started, but have not been served."""
    try:
        return list(json.loads((folder / _LACKING_MODELS).read_bytes()))
    except FileNotFoundError:
        return []


def publish_served_versions(
    folder: Path, versions: dict[str, list[int]], lacking: list[str]
) -> None:
    for name, content in ((_LACKING_MODELS, lacking), (_SERVED_MODELS, versions)):
        with atomic_write(folder / name) as temporary:
            temporary.write_text(json.dumps(content))


def withdraw_served_versions(folder: Path) -> None:
    for name in (_SERVED_MODELS, _LACKING_MODELS):
        (folder / name).unlink(missing_ok=True)


def stop_notice(folder: Path, pid: int) -> Path:
    """Return the file that tells a backend that it is about to be killed."""
    return folder / f"{pid}.stop"


@contextlib.contextmanager
def reporting_load_failure(folder: Path | None, model: str, version: int) -> Iterator[None]:
    """Leave a record of an error in the block, before the error goes on to Triton."""
    try:
        yield
    except Exception as error:
        if folder is not None:
            cause = str(error).partition("\n")[0] or type(error).__name__
            lasting = isinstance(error, FormatError | InputError)
            failure = LoadFailure(model, version, cause, isinstance(error, StoreError), lasting)
            path = folder / f"{os.getpid()}{_FAILED}"
            with contextlib.suppress(OSError), atomic_write(path) as temporary:
                temporary.write_text(json.dumps(asdict(failure)))
        raise


def take_load_failures(folder: Path, model: str | None = None) -> list[LoadFailure]:
    """Read and remove the records that backends have left: those of one model, or all."""
    failures = []
    for path in sorted(folder.glob(f"[0-9]*{_FAILED}")):
        # Another thread may have taken it first, and a file that is no record says nothing.
        with contextlib.suppress(OSError, ValueError, TypeError):
            failure = LoadFailure(**json.loads(path.read_bytes()))
            if model in (None, failure.model):
                path.unlink()
                failures.append(failure)
    return failures
