"""Decoded images on disk, so that a file is decoded once for all epochs and runs.

An entry is one canvas, then its facts as JSON. It is named after the bytes of its file, in a folder named after the
preprocessing, so it cannot be stale. It appears by a rename, so runs need no lock and a kill leaves no half.
"""

import contextlib
import hashlib
import io
import json
import logging
import math
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL

from fundusfast.data.images import REVISION, Facts
from fundusfast.data.preprocessing import Preprocessing

logger = logging.getLogger("fundusfast")
RESERVE = 1 << 30  # bytes of the disk that are never taken
_ABANDONED = 24 * 3600  # seconds, after which a partial entry is a killed run's


def digest_of(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def open_cache(root: Path | None, preprocessing: Preprocessing) -> "ImageCache | None":
    """Under `root`, or FUNDUSFAST_CACHE, or the user's cache folder. None if no private folder can be made there."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fundusfast")
    try:
        return ImageCache(Path(root or os.environ.get("FUNDUSFAST_CACHE") or default).expanduser(), preprocessing)
    except (OSError, RuntimeError) as error:  # the second, for a user with no home
        logger.info("No image cache, so every epoch decodes the files: %s", error)
        return None


class ImageCache:
    def __init__(self, root: Path, preprocessing: Preprocessing) -> None:
        self.shape, self.size = preprocessing.shape, math.prod(preprocessing.shape)
        self.whole = True  # every image offered is in it
        user = os.getuid() if hasattr(os, "getuid") else None
        steps = preprocessing.crop_margins, preprocessing.prescale, preprocessing.stretch
        key = repr((self.shape, *steps, REVISION, PIL.__version__, user))
        self.folder = root / f"images-{self.shape[0]}x{self.shape[1]}-{digest_of(key.encode())[:12]}"
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if user is not None:
            if self.folder.lstat().st_uid == user:
                self.folder.chmod(0o700)
            if (status := self.folder.stat()).st_uid != user or status.st_mode & 0o077 or self.folder.is_symlink():
                raise PermissionError(f"{self.folder} cannot be kept from other users")
        (self.folder / "partial").mkdir(0o700, exist_ok=True)
        for path in (self.folder / "partial").iterdir():
            with contextlib.suppress(FileNotFoundError):  # another run has just finished it
                if path.stat().st_mtime < time.time() - _ABANDONED:
                    path.unlink()

    def read_into(self, digest: str, canvas: np.ndarray) -> bool:
        """Whether the entry was there to fill the dense `canvas`. This holds up a GPU's step, so does no more."""
        try:
            with io.FileIO(self._path(digest)) as file:
                return file.readinto(canvas.data) == self.size
        except OSError:
            return False

    def verified(self, digest: str) -> tuple[str, Facts] | None:
        """The digest of the canvas and its facts, unless the entry is absent or, as after a power cut, damaged."""
        try:
            entry = Path(self._path(digest)).read_bytes()
            pixels, box, eye, dark = json.loads(entry[self.size :])
        except (OSError, ValueError, TypeError):
            return None
        sound = pixels == digest_of(memoryview(entry)[: self.size])
        return (pixels, Facts(box and tuple(box), eye, dark)) if sound else None

    def store(self, digest: str, canvas: np.ndarray, pixels: str, facts: Facts, still_to_come: int) -> None:
        """Stops for good once this image and those to come would take over half of the free space."""
        if not self.whole:
            return
        try:
            if (needed := (1 + still_to_come) * self.size) > (shutil.disk_usage(self.folder).free - RESERVE) / 2:
                raise OSError(f"{needed / 2**30:.1f} GiB would take over half of the free space")
            path = Path(self._path(digest))
            path.parent.mkdir(0o700, exist_ok=True)
            handle, partial = tempfile.mkstemp(dir=self.folder / "partial")  # for its owner alone
            try:
                with os.fdopen(handle, "wb") as file:
                    file.writelines([canvas.data, json.dumps([pixels, *facts]).encode()])
                Path(partial).replace(path)
            except OSError:
                Path(partial).unlink(missing_ok=True)
                raise
        except OSError as error:
            if self.whole:
                self.whole = False
                logger.info("Not caching in %s: %s. `--cache-dir` chooses another place", self.folder.parent, error)

    def _path(self, digest: str) -> str:
        return f"{self.folder}/{digest[:2]}/{digest}"
