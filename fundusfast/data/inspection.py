"""One pass over a manifest's files: it finds the bad ones now and by name, and fills the cache."""

from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from fundusfast.data.cache import ImageCache, digest_of
from fundusfast.data.formats import read_file
from fundusfast.data.images import decode
from fundusfast.data.manifest import EYES, Manifest
from fundusfast.data.preprocessing import Box, Preprocessing
from fundusfast.data.problems import Problems
from fundusfast.data.threads import run_groups, thread_count
from fundusfast.errors import InputError
from fundusfast.progress import track

_MISSING = "does not exist"


class _Found(NamedTuple):
    digest: str = ""
    pixels: str = ""  # a digest of the canvas; "" for a dark one, which is nobody's picture
    box: Box | None = None
    named_eye: str = ""
    fault: str = ""


def check_images(manifest: Manifest, preprocessing: Preprocessing) -> Manifest:
    """`inspect_images`, with its problems raised or logged."""
    problems = Problems()
    manifest = inspect_images(manifest, preprocessing, problems)
    problems.settle()
    return manifest


def inspect_images(
    manifest: Manifest,
    preprocessing: Preprocessing,
    problems: Problems,
    image_cache: ImageCache | None = None,
    skip_bad: bool = False,
) -> Manifest:
    """The images that can be read, with their `digest`, `pixels` and `box`.

    With `skip_bad`, the others are only warnings, and nearly black ones are left out too.
    """
    paths = manifest.rows["path"].tolist()
    groups = (
        (None, [partial(_inspect, path, preprocessing, image_cache, len(paths) - 1 - i)])
        for i, path in enumerate(paths)
    )
    results = track(run_groups(groups, 4 * thread_count()), "Checking images", len(paths))
    found = pd.DataFrame([result for _, (result,) in results], manifest.rows.index, _Found._fields)
    seen = Manifest(manifest.source, manifest.rows.join(found), manifest.labels)

    fault, end = found["fault"], ", so it is left out" if skip_bad else ""
    dark, missing = (fault == "") & (found["pixels"] == ""), fault == _MISSING
    names_in = cache(_names_in)

    def absent(row: pd.Series) -> str:
        path = Path(row["path"])
        alike = names_in(path.parent).get(path.stem.casefold())
        return f"{row['image']} {_MISSING} (looked for {path}" + (f"; there is {alike}" if alike else "") + f"){end}"

    seen.report(problems, missing, absent, not skip_bad)
    seen.report(problems, (fault != "") & ~missing, lambda row: f"{row['image']} {row['fault']}{end}", not skip_bad)
    seen.report(problems, dark, lambda row: f"{row['image']} is nearly black{end}", fatal=False)
    if dark.sum() > max(2, (fault == "").sum() / 2):
        cause = "most images are nearly black. If they hold 10 or 12 bits in 16-bit files, scale them to the full range"
        problems.add(manifest.source, [0], lambda _: f"is unusable: {cause}" if manifest.source.name else cause)
    seen.report(
        problems,
        (found["named_eye"] != "") & manifest.rows["eye"].isin(EYES) & (found["named_eye"] != manifest.rows["eye"]),
        lambda row: f"{row['image']} is given as the {row['eye']} eye, but its DICOM laterality is {row['named_eye']}",
    )
    for name in ("digest", "pixels", "box"):
        manifest = manifest.with_column(name, found[name])
    return manifest.where((fault == "") & ~(dark & skip_bad))


def _inspect(path: str, preprocessing: Preprocessing, image_cache: ImageCache | None, still_to_come: int) -> _Found:
    try:
        encoded = read_file(path)  # once, so that the digest is that of the bytes decoded
        digest = digest_of(encoded)
        if image_cache and (known := image_cache.verified(digest)):
            pixels, facts = known
        else:
            canvas, facts = decode(encoded, preprocessing)
            pixels = digest_of(canvas.data)
            if image_cache:
                image_cache.store(digest, canvas, pixels, facts, still_to_come)
    except (OSError, InputError) as error:
        return _Found(fault=fault_of(error))
    return _Found(digest, "" if facts.dark else pixels, facts.box, facts.eye)


def fault_of(error: OSError | InputError) -> str:
    """Words to follow a file's name."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return _MISSING
    return f"cannot be read: {error.strerror}" if isinstance(error, OSError) else str(error)


def _names_in(folder: Path) -> dict[str, str]:
    """To point out a file that differs only in case or in its ending."""
    return {path.stem.casefold(): path.name for path in folder.glob("*")}
