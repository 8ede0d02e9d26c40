"""The images that a saved model is given: a manifest, files and folders, or one patient's two eyes."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fundusfast.data.formats import SUFFIXES
from fundusfast.data.layout import PLAIN, Layout
from fundusfast.data.manifest import Manifest, manifest_of_images
from fundusfast.data.reader import ManifestReader
from fundusfast.errors import require
from fundusfast.training.config import RunConfig


@dataclass(frozen=True)
class Inputs:
    paths: Sequence[Path] = ()  # one manifest, or image files and folders
    eye: str | None = None  # of every one of those files
    left: Path | None = None
    right: Path | None = None
    layout: Layout = PLAIN

    def __post_init__(self) -> None:
        eyes = self.left is not None or self.right is not None
        require(bool(self.paths) or eyes, "give a manifest, image files or folders, or `--left` and `--right`")
        require(not eyes or not (self.paths or self.eye), "`--left` and `--right` take no other images, and no `--eye`")
        require(self.left is None or self.left != self.right, f"{self.left} is given as both eyes")
        if self.is_manifest:
            require(self.eye is None, "`--eye` is for image files; a manifest gives the eye in its own column")
        else:
            require(self.layout == PLAIN, "`--column`, `--images`, `--sheet` and `--encoding` are for a manifest")

    @property
    def is_manifest(self) -> bool:
        return len(self.paths) == 1 and self.paths[0].suffix.lower() not in SUFFIXES and not self.paths[0].is_dir()

    def reader(self, config: RunConfig) -> ManifestReader:
        return ManifestReader(self.paths[0], self.layout, config.labels)

    def read(self, config: RunConfig, labels: Sequence[str] = (), needs: Sequence[str] = ()) -> Manifest:
        """With a manifest's values of these `labels`."""
        if self.is_manifest:
            continuous, binary = ([n for n in names if n in labels] for names in (config.continuous, config.binary))
            return self.reader(config).settled(continuous, binary, [*needs, *(["eye"] if config.needs_eye else [])])
        if not self.paths:
            eyes = {eye: str(path) for eye, path in (("left", self.left), ("right", self.right)) if path is not None}
            return manifest_of_images(list(eyes.values()), None).as_one_patient(list(eyes))
        files = [file for path in self.paths for file in _image_files(path)]
        unknown = not self.eye and config.needs_eye and not any(file.lower().endswith(".dcm") for file in files)
        require(not unknown, "OU-CoViT needs each image's eye: give `--eye`, `--left` and `--right`, or a manifest")
        return manifest_of_images(files, self.eye)


def _image_files(path: Path) -> list[str]:
    if not path.is_dir():
        return [str(path)]
    files = list(_walk(str(path)))
    require(bool(files), f"{path} holds no image that ends in {', '.join(SUFFIXES)}")
    return files


def _walk(folder: str) -> Iterator[str]:
    """As text, which takes a fifth of the memory of `Path`s. A folder that cannot be listed raises."""
    with os.scandir(folder) as entries:
        found = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
    for name, is_folder in found:
        path = os.path.normpath(folder + os.sep + name)
        if is_folder:
            yield from _walk(path)
        # macOS leaves a hidden "._" companion beside each file that it copies to another file system.
        elif name.lower().endswith(SUFFIXES) and not name.startswith("."):
            yield path
