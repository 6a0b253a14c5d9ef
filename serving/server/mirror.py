"""The repository that Triton sees: links to the user's files, under configs with our overrides.

The user's repository is never written to, so it may be read-only and shared between servers.
"""

from pathlib import Path

from embedding_backend.errors import FormatError, InputError
from embedding_backend.store.manifest import MANIFEST, read_manifest
from serving.model_folder import CONFIG, models, versions
from serving.server.config import overridden, read_config
from serving.server.settings import Settings


def mirror_repository(
    repository: Path, mirror: Path, settings: Settings, *, gpu: bool
) -> list[str]:
    """Fill `mirror`, refusing damaged models early; returns the models' names."""
    if not repository.is_dir():
        raise InputError(f"{repository}: there is no such folder")
    if (repository / CONFIG).exists():
        raise InputError(f"{repository} is a model; serve its repository, {repository.parent}")
    found = models(repository)
    if not found:
        raise InputError(f"{repository} holds no model; `ctrserve convert` adds one")
    mirror.mkdir()
    for model in found:
        if _is_ours(model):
            _mirror_model(model, mirror / model.name, settings, gpu)
        else:
            (mirror / model.name).symlink_to(model.resolve())
    return [model.name for model in found]


def _is_ours(model: Path) -> bool:
    marks = (MANIFEST, "tables")
    return any((version / mark).exists() for version in versions(model) for mark in marks)


def _mirror_model(model: Path, target: Path, settings: Settings, gpu: bool) -> None:
    read_manifest(versions(model)[-1])
    if not (model / CONFIG).is_file():
        raise FormatError(f"{model / CONFIG} is missing")
    config = read_config(model / CONFIG)
    target.mkdir()
    (target / CONFIG).write_text(
        overridden(config, settings.parameters, gpu=gpu, instances=settings.instances)
    )
    for version in versions(model):
        # A folder of links rather than a link, so that Python's __pycache__ lands in the mirror.
        (target / version.name).mkdir()
        for entry in version.iterdir():
            if entry.name != "__pycache__":
                (target / version.name / entry.name).symlink_to(entry.absolute())
