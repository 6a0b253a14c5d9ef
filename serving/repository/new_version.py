"""Adding a version to a repository, whole or not at all.

The version is built in a hidden folder and published by one rename. Its builder holds a lock on
that folder, so a later run can tell what a killed one left behind, and removes it.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Self

from embedding_backend.base.errors import InputError
from embedding_backend.base.files import atomic_write, sync
from serving.protocol.named import defaulted_output
from serving.protocol.signature import quoted
from serving.repository.config import config_signature, parse_config, read_config
from serving.repository.layout import CONFIG, versions

STAGING_PREFIX = ".ctrserve-staging-"
_PARAMETER = "parameters { key: %s value { string_value: %s } }\n"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def check_name(name: str) -> None:
    """Refuse a model name that is not safe as the name of a folder."""
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a model: use up to 128 letters, digits, '_', '.' and '-', "
            "and do not start with '.' or '-'"
        )


class NewVersion:
    """A model's next version, while it is being built.

    Within `with`, fill `folder` and call `publish`; otherwise nothing is left behind. A config that
    is there already is kept, and gains only those of `parameters` that it lacks.
    """

    def __init__(
        self, repository: Path, name: str, config: str, parameters: Mapping[str, str] | None = None
    ) -> None:
        check_name(name)
        self._repository, self._model = repository, repository / name
        self._config = config
        self._parameters = parameters or {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._check_tensors()
        with contextlib.ExitStack() as stack:
            for folder in reversed((self._repository, *self._repository.parents)):
                if not folder.exists():
                    folder.mkdir(exist_ok=True)
                    stack.callback(_remove_if_empty, folder)
            # Build beside the other versions, if any, since a model may be a mount of its own.
            parent = self._model if self._model.is_dir() else self._repository
            for place in {self._repository, parent}:
                _remove_abandoned(place)
            self._staging = parent / f"{STAGING_PREFIX}{secrets.token_hex(6)}"
            stack.callback(shutil.rmtree, self._staging, ignore_errors=True)
            self._staging.mkdir()
            stack.callback(os.close, _lock(self._staging, wait=True))
            self.folder = self._staging / "1"
            self.folder.mkdir()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._cleanup.close()

    def publish(self, check: Callable[[], object] = lambda: None) -> Path:
        """Make the folder the model's next version, and return it.

        `check` may raise to refuse it. No other conversion publishes between that and the rename.
        """
        if not self._model.exists():
            self._write_config(self._staging)
            if _rename(self._staging, self._model):
                return self._model / self.folder.name
        self._check_tensors()  # again: another run may have made the model meanwhile
        descriptor = _lock(self._model, wait=True)
        try:
            check()
            self._write_config(self._model)
            while True:
                taken = versions(self._model)
                target = self._model / str(int(taken[-1].name) + 1 if taken else 1)
                if _rename(self.folder, target):
                    return target
        finally:
            os.close(descriptor)

    def _write_config(self, model: Path) -> None:
        path = model / CONFIG
        text = read_config(path) if path.exists() else self._config
        present = parse_config(text).parameters
        added = [
            _PARAMETER % (quoted(key), quoted(value))
            for key, value in self._parameters.items()
            if key not in present
        ]
        if added or not path.exists():
            with atomic_write(path) as temporary:
                temporary.write_text("".join([text.rstrip("\n"), "\n", *added]), encoding="utf-8")

    def _check_tensors(self) -> None:
        """Refuse a version whose tensors differ from those in the model's existing config."""
        path = self._model / CONFIG
        if path.exists():
            # Signatures are compared as text, which leaves out the order and what is optional.
            # DEFAULTED is left out too, since the user may add it.
            defaulted, _ = defaulted_output(self._parameters)
            old, new = (
                str(config_signature(text).without_output(defaulted))
                for text in (read_config(path), self._config)
            )
            if old != new:
                raise InputError(
                    f"{self._model} has the tensors {old}, but this version has {new}. "
                    "Versions share one config, so give it another --name"
                )


def _rename(source: Path, target: Path) -> bool:
    """Rename a folder durably, or return False if another run took the name first."""
    try:
        source.rename(target)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            return False
        raise
    sync(target.parent)
    return True


def _lock(folder: Path, *, wait: bool) -> int:
    """Lock a folder, and return the descriptor that holds the lock."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        if not wait:
            os.close(descriptor)
            raise
        # Going on unlocked is safe: where folders cannot be locked, no run removes another's.
    return descriptor


def _remove_abandoned(parent: Path) -> None:
    """Remove the staging folders that killed runs left in `parent`."""
    for staging in parent.glob(f"{STAGING_PREFIX}*"):
        # A builder locks its folder before putting anything in it, so an empty one may be live.
        with contextlib.suppress(OSError):
            if any(staging.iterdir()):
                descriptor = _lock(staging, wait=False)
                shutil.rmtree(staging, ignore_errors=True)
                os.close(descriptor)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
