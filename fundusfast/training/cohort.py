"""The images that a run learns from: read, checked, split and cached. `check` and `train` both take these steps."""

import logging

from fundusfast.data.augmentation import Augmentation
from fundusfast.data.batches import Sampler
from fundusfast.data.cache import ImageCache, open_cache
from fundusfast.data.inspection import inspect_images
from fundusfast.data.manifest import Manifest
from fundusfast.data.patients import check_copies, check_patients, with_copies_together, with_splits
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.data.problems import Problems
from fundusfast.data.reader import ManifestReader
from fundusfast.errors import require
from fundusfast.training.settings import DataSettings

logger = logging.getLogger("fundusfast")


class Cohort:
    """Making one checks the tables; `inspect` then checks the files. What either finds goes to `problems`."""

    def __init__(self, settings: DataSettings, manifest: Manifest, problems: Problems) -> None:
        self.settings, self.problems = settings, problems
        self.cache: ImageCache | None = None
        self.source: Manifest | None = None
        binary = list(manifest.labels)[manifest.continuous :]
        require(settings.fold is None or manifest.has("patient"), f"{manifest.source} needs patients to make folds")
        self.dealt = (settings.fold is not None or not manifest.has("split")) and manifest.has("patient")
        if self.dealt:
            nameless = manifest.rows["patient"] == ""
            manifest.report(problems, nameless, lambda _: "there is no patient to split by")
            manifest = with_splits(manifest, binary, settings.split_seed, settings.fold or 0)
        check_patients(manifest, problems)
        self.manifest = manifest
        if settings.source is not None:
            source = ManifestReader(settings.source, settings.source_layout, binary, problems).read([], binary)
            self.source = source.split("train") if source.has("split") else source

    def inspect(self, preprocessing: Preprocessing, cache: bool) -> None:
        """Patients who share a picture get one split, if we dealt the splits. None held out stays in the source."""
        self.cache = open_cache(self.settings.cache_dir, preprocessing) if cache else None
        options = preprocessing, self.problems, self.cache, self.settings.skip_bad_images
        self.manifest = inspect_images(self.manifest, *options)
        if self.dealt:
            self.manifest = with_copies_together(self.manifest)
        check_copies(self.manifest, self.problems)
        if self.source is not None:
            self.source = self._without_held_out(inspect_images(self.source, *options))

    def _without_held_out(self, source: Manifest) -> Manifest:
        held_out = self.manifest.rows[self.manifest.rows["split"].isin(["val", "test"])]
        leaks = source.of_patients_with({*held_out["digest"], *held_out["pixels"]})
        if leaks.any():
            logger.info("Left out %d source images of patients in the target's val or test split", leaks.sum())
        source = source.where(~leaks)
        # Unrelated sets both count their patients from 1, so a name alone proves nothing.
        if namesakes := len({*source.rows["patient"]} & {*held_out["patient"]} - {""}):
            doubt = (
                f"has {namesakes} patients with the ID of one in the target's val or test split. If they are the same "
                "people, keep them out of the source's train split"
            )
            self.problems.add(source.source, [0], lambda _: doubt, fatal=False)
        return source

    def require_learnable(self) -> None:
        manifest, name = self.manifest, self.manifest.source
        advice = "or a patient on every row to split by. `--column patient=HEADER` names yours"
        require(manifest.has("split") or not len(manifest), f"{name} needs a split column, {advice}")
        train, val = manifest.split("train"), manifest.split("val")
        for split, images in (("train", train), ("val", val)):
            require(len(images) > 0, f"{name} has no images in the {split} split")
        for label, values in train.labels.items():
            require(values.nunique() > 1, f"{name}: {label} needs at least two different values in the train split")
        require(val.labels.notna().any(axis=None), f"{name} has no labels in the val split")
        require(self.source is None or len(self.source) > 0, f"{self.settings.source} has no image to train on")

    def sampler(self, batch_size: int, canvas: Preprocessing) -> Sampler:
        settings = self.settings
        strengths = (settings.rotation, settings.flip, settings.crop, settings.jitter) if settings.augment else ()
        return Sampler(batch_size, settings.seed, Augmentation(*strengths), canvas)
