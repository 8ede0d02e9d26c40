"""`evaluate`: a run folder or an export against a manifest's labels."""

import logging
from pathlib import Path

from fundusfast.data.inspection import check_images
from fundusfast.data.layout import PLAIN, Layout
from fundusfast.data.reader import read_manifest
from fundusfast.deploy.predictor import Predictor
from fundusfast.deploy.stream import outputs_of
from fundusfast.errors import require
from fundusfast.evaluation.bootstrap import full_metrics
from fundusfast.evaluation.metrics import Metrics, Scored

logger = logging.getLogger("fundusfast")


def evaluate(predictor: Predictor, manifest: Path, split: str = "held-out", layout: Layout = PLAIN) -> Metrics:
    """Metrics on a split of the manifest, or on "all" of it.

    "held-out" is the test split, or every row if there are no splits, less the patients with an image that the
    run trained or validated on.
    """
    run, config = predictor.path, predictor.config
    recorded = (run / "splits.csv").exists()
    every_row = "`--split all` scores every row, even those that it trained on"
    require(
        split != "held-out" or recorded,
        f"{run} holds no record of the images that it trained on, as its run folder does. "
        f"`--split test` goes by the manifest's split column; {every_row}",
    )
    images = read_manifest(manifest, config.continuous, config.binary, ["eye"] if config.needs_eye else [], layout)
    if split != "all" and (split != "held-out" or images.has("split")):
        name, advice = "test" if split == "held-out" else split, every_row
        if not images.has("split"):
            place = "With no `--split`, it scores the patients that the run held out"
            place = place if recorded else "The images that it held out are those in its run's predictions.csv"
            advice = f"it has no split column. {place}; {every_row}"
        images = images.split(name)
        require(len(images) > 0, f"{manifest} has no images in a {name} split: {advice}")
    images = check_images(images, config.preprocessing)
    if split == "held-out":
        from fundusfast.training.run_folder import digests_seen

        seen = images.of_patients_with(digests_seen(run))
        require(not seen.all(), f"{run} has seen every patient in {manifest}; `--split all` scores them anyway")
        if seen.any():
            logger.info("Left out %d images of patients that the run trained or validated on", seen.sum())
        images = images.where(~seen)
    scored = Scored(images, outputs_of(predictor.engine, images, predictor.batch_size), config.thresholds)
    return full_metrics(scored, config.joint)[0]
