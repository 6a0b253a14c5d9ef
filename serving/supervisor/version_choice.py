"""Which versions of a model to serve."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from embedding_backend.base.errors import Error, FormatError, NotPushed, StoreError
from embedding_backend.store.manifest import MANIFEST
from serving.repository.config import parse_config, read_config
from serving.repository.layout import CONFIG, pinned_version, versions


@dataclass(frozen=True)
class VersionFolder:
    """A version, identified by its manifest too, since a deleted one's number can be used again."""

    folder: Path
    manifest: bytes  # empty if there is none

    @property
    def number(self) -> int:
        return int(self.folder.name)


@dataclass(frozen=True)
class VersionChoice:
    """The versions of one model that Triton is to serve."""

    model: Path
    config: str | None  # None for another backend's model, which Triton gets as it is
    versions: tuple[VersionFolder, ...]  # newest first
    pinned: bool = False


def choose(
    model: Path, check: Callable[[VersionFolder, bool], None]
) -> tuple[VersionChoice, list[Error]]:
    """Choose the best versions that pass `check`, and say why better ones were passed over.

    A pin allows one version only. Without one, the config's version_policy applies to the sound
    versions, and by default takes the newest. Raises the first reason if none is left.
    `check` is also told whether the model is one of ctrserve's.
    """
    folders = versions(model)[::-1]
    ours = any((folder / name).exists() for folder in folders for name in (MANIFEST, "tables"))
    if not ours:
        foreign = tuple(VersionFolder(folder, b"") for folder in folders)
        if foreign:
            check(foreign[0], False)
        return VersionChoice(model, None, foreign), []
    if not (model / CONFIG).is_file():
        raise FormatError(f"{model / CONFIG} is missing")
    config = read_config(model / CONFIG)
    policy = parse_config(config).version_policy
    if pinned := pinned_version(model):
        folders = [pinned]
    elif policy.HasField("specific"):
        folders = [folder for folder in folders if int(folder.name) in policy.specific.versions]
    if policy.HasField("all") or policy.HasField("specific"):
        wanted = len(folders)
    else:
        wanted = policy.latest.num_versions or 1
    chosen: list[VersionFolder] = []
    reasons: list[Error] = []
    for folder in folders:
        if len(chosen) == wanted:
            break
        try:
            manifest = folder / MANIFEST
            version = VersionFolder(folder, manifest.read_bytes() if manifest.is_file() else b"")
            check(version, True)
            chosen.append(version)
        except Error as error:
            if isinstance(error, StoreError) and not isinstance(error, NotPushed):
                raise  # an outage is no reason to serve older weights
            reasons.append(error)
        except OSError as error:
            reasons.append(FormatError(f"{error.filename or folder}: {error.strerror}"))
    if not chosen:
        reasons.append(FormatError(f"{model} has no version that its version_policy names"))
        raise reasons[0]
    return VersionChoice(model, config, tuple(chosen), pinned is not None), reasons


def version_list(numbers: Iterable[int]) -> str:
    return f"version {', '.join(map(str, numbers))}"
