"""A run's weights in other forms, and a run from the CdCL authors' weights."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fundusfast.data.manifest import check_label_names
from fundusfast.errors import require, require_new
from fundusfast.models import CdCL, OUCoViT, from_cdcl_authors, save_peft
from fundusfast.models.checkpoints import load_strictly, read_state
from fundusfast.training import run_folder
from fundusfast.training.cdcl import AUTHORS_PREPROCESSING
from fundusfast.training.config import RunConfig


def export_self_contained(run: Path, out: Path, base: str | Path | None = None) -> None:
    """A run folder with all the weights, and nothing that names a patient or a path."""
    with _new_folder(out) as folder:
        model = run_folder.load(run, base=base)
        folder.mkdir()
        run_folder.save(folder, model, replace(model.config, base=None))


def export_peft(run: Path, out: Path, base: str | Path | None = None) -> None:
    with _new_folder(out) as folder:
        model = run_folder.load(run, base=base)
        require(isinstance(model, OUCoViT), f"{run} has no LoRA weights: only an OU-CoViT run on a ViT does")
        stored = model.config.base or {}
        save_peft(model, folder, stored.get("name"), transformers=stored.get("format") == "transformers")


def import_cdcl(
    checkpoint: Path, out: Path, labels: Sequence[str], backbone: str, ratio: float, image_size: tuple[int, int]
) -> None:
    """The checkpoint holds none of the other arguments."""
    check_label_names(labels)
    with _new_folder(out) as folder:
        model = CdCL(backbone, len(labels), ratio, pretrained=False)
        load_strictly(model, from_cdcl_authors(read_state(checkpoint)), checkpoint)
        preprocessing = replace(AUTHORS_PREPROCESSING, height=image_size[0], width=image_size[1])
        options = {"num_classes": len(labels), "ratio": ratio}
        folder.mkdir()
        run_folder.save(folder, model, RunConfig("cdcl", backbone, options, preprocessing, [], list(labels)))


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """Gives a name to make. That folder becomes `out` once it is whole."""
    require_new(out)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
        yield Path(scratch, "new")
        require_new(out)
        Path(scratch, "new").rename(out)
