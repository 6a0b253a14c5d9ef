"""The repository that Triton sees: links to the user's files, under configs with our overrides.

The user's repository is never written to, so it may be read-only and shared between servers.
"""

import shutil
from collections.abc import Collection
from pathlib import Path

from embedding_backend.store.history import DELTAS
from serving.protocol.settings import Settings
from serving.repository.layout import CONFIG
from serving.supervisor.overrides import with_overrides
from serving.supervisor.version_choice import VersionChoice, VersionFolder


class TritonRepository:
    """The folder of links and configs that Triton is given as its model repository."""

    def __init__(self, folder: Path, settings: Settings, *, gpu: bool) -> None:
        self.folder, self._settings, self._gpu = folder, settings, gpu
        folder.mkdir()

    def write(self, choice: VersionChoice, loaded: Collection[VersionFolder] = ()) -> None:
        """Write a model's config, and link the chosen versions.

        The links of `loaded` versions are left alone, or Triton would load them again.
        """
        target = self.folder / choice.model.name
        if choice.config is None or target.is_symlink():
            _remove(target)
        if choice.config is None:
            target.symlink_to(choice.model.resolve())
            return
        target.mkdir(exist_ok=True)
        numbers = [version.number for version in choice.versions]
        config = with_overrides(choice.config, numbers, self._settings, gpu=self._gpu)
        (target / CONFIG).write_text(config, encoding="utf-8")
        for version in set(choice.versions) - set(loaded):
            # A folder of links rather than a link, so that Python's __pycache__ lands here.
            # The deltas are found through the manifest's link, since they may come later.
            links = target / str(version.number)
            _remove(links)
            links.mkdir()
            for entry in version.folder.iterdir():
                if entry.name not in ("__pycache__", DELTAS):
                    (links / entry.name).symlink_to(entry.absolute())

    def prune(self, name: str, kept: Collection[VersionFolder]) -> None:
        """Remove a model's other versions, or with none kept, the model."""
        target = self.folder / name
        if not kept:
            _remove(target)
        elif not target.is_symlink():
            names = {CONFIG, *(str(version.number) for version in kept)}
            for entry in target.iterdir():
                if entry.name not in names:
                    _remove(entry)

    def clear(self) -> None:
        for entry in self.folder.iterdir():
            _remove(entry)


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)
