"""Copies of a model as users make them, and links that are repointed."""

import copy
import subprocess

# Each copies the model $1 to $2.
COPIERS = {
    "cp -r": 'cp -r "$1" "$2"',
    "cp -al": 'cp -al "$1" "$2"',
    "cp -rs": 'cp -rs "$1" "$2"',
    "ln -s": 'mkdir -p "$2/1" && ln -rs "$1"/config.pbtxt "$2" && ln -s "$1"/1/* "$2/1"',
}


def copy_of(model, repository, copier):
    """A `Model` in another repository, whose later updates differ from the original's."""
    other = copy.deepcopy(model)
    other.path = repository / model.path.name
    other.rng.random()
    repository.mkdir()
    subprocess.run(["sh", "-c", COPIERS[copier], "sh", model.path, other.path], check=True)
    return other


def repoint(link, target):
    new = link.with_name(".new")
    new.symlink_to(target)
    new.replace(link)
