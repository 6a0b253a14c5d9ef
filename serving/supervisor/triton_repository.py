"""The repository that Triton sees: links to the user's files, under configs with our overrides.

The user's repository is never written to, so it may be read-only and shared between servers.
"""

import shutil
from collections.abc import Collection
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from embedding_backend.store.history import DELTAS
from serving.protocol.packed import COUNT_SPEC, DEFAULTED
from serving.protocol.settings import Settings
from serving.repository.config import parse_config
from serving.repository.layout import CONFIG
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
        config = _with_overrides(choice.config, numbers, self._settings, gpu=self._gpu)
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


def _with_overrides(text: str, versions: list[int], settings: Settings, *, gpu: bool) -> str:
    """Apply the supervisor's choices to a config. On GPUs, `settings.instances` is per GPU."""
    config = parse_config(text)
    config.version_policy.specific.versions[:] = sorted(versions)
    for key, value in settings.parameters.items():
        config.parameters[key].string_value = value
    outage = config.parameters.get("on_outage")
    may_default = outage is not None and outage.string_value == "default"
    if may_default and all(output.name != DEFAULTED for output in config.output):
        text_format.Merge(f"output {COUNT_SPEC.config_entry(DEFAULTED)}", config)
    kinds = model_config_pb2.ModelInstanceGroup
    if settings.instances is not None:
        del config.instance_group[1:]
    for group in config.instance_group or [config.instance_group.add()]:
        group.kind = kinds.KIND_GPU if gpu else kinds.KIND_CPU
        group.count = settings.instances or group.count or 1
        if not gpu:
            del group.gpus[:]
    return text_format.MessageToString(config)


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)
