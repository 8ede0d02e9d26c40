"""An unfinished run's folder: its lock, its checkpoint, and the proof that a resumed run is the same run."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import torch

from fundusfast.errors import InputError, TrainingError, require
from fundusfast.training.config import CHECKPOINT
from fundusfast.training.files import atomic
from fundusfast.training.method import Method
from fundusfast.training.run_folder import LOCK, holds_a_run, require_unused
from fundusfast.training.settings import MACHINE_SETTINGS, Settings

logger = logging.getLogger("fundusfast")
VERSION = 1


def identity_of(method: Method, settings: Settings) -> dict[str, Any]:
    """All that decides a run's result, but for the machine. The frozen weights are in no checkpoint."""
    data, frozen = hashlib.sha256(), hashlib.sha256()
    for manifest in filter(None, (method.manifest, method.cohort.source)):
        for table in (manifest.rows[["digest", "patient", "eye", "visit", "split"]], manifest.labels):
            data.update(table.to_csv(index=False, lineterminator="\n").encode())
    for parameter in method.model.parameters():
        if not parameter.requires_grad:
            frozen.update(parameter.detach().cpu().contiguous().numpy().data)
    chosen = {name: value for name, value in settings.record().items() if name not in MACHINE_SETTINGS}
    digests = {"data": data.hexdigest()[:32], "frozen weights": frozen.hexdigest()[:32]}
    return json.loads(json.dumps({"method": method.config.method, **chosen, **digests}))


def require_open(run: Path, resume: bool) -> None:
    """To resume, the folder may also hold a run, finished or not."""
    if not resume and not (run / "metrics.json").exists():
        require(
            not (run / CHECKPOINT).exists(), f"{run} holds an unfinished run; add `--resume`, or choose another folder"
        )
    if not (resume and holds_a_run(run)):
        require_unused(run)


class Checkpoints:
    def __init__(self, run: Path, identity: dict[str, Any]) -> None:
        self.run, self.identity = run, identity
        self.state: dict[str, Any] | None = None  # the trainer's, as it was found
        self.metrics: dict[str, Any] | None = None  # those of a run that was found finished
        self.last: str | None = None  # names the epoch on disk

    @contextmanager
    def held(self, resume: bool) -> Iterator[None]:
        """Reserves the folder. If the block fails before a first epoch is saved, the folder is free again."""
        self.run.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.run / LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(f"another process is training in {self.run}") from None
        try:
            with lock:
                require_open(self.run, resume)
                self.read()
                with self._explaining_failure():
                    if self.state is None and self.metrics is None:
                        self.save(None)
                    yield
                (self.run / CHECKPOINT).unlink(missing_ok=True)
        finally:
            (self.run / LOCK).unlink(missing_ok=True)

    def save(self, state: dict[str, Any] | None) -> None:
        with atomic(self.run / CHECKPOINT) as partial, partial.open("wb") as file:
            try:
                torch.save({"version": VERSION, "identity": self.identity, "trainer": state}, file)
            except RuntimeError as error:  # from closing its archive, which hides why a write failed
                raise (error.__context__ or error) from None
        self.last = last_epoch(state)

    def read(self) -> None:
        path = self.run / ("metrics.json" if (self.run / "metrics.json").exists() else CHECKPOINT)
        if not path.exists():
            return
        try:
            if path.name == CHECKPOINT:
                found = torch.load(path, "cpu", weights_only=True)
                version, stored, self.state = found["version"], found["identity"], found["trainer"]
            else:
                self.metrics = found = json.loads(path.read_text(encoding="utf-8"))
                version, stored = VERSION, found.get("identity")
        except Exception as error:  # the unpickler raises many types
            raise InputError(f"{path} is damaged: {error!r}") from None
        require(version <= VERSION, f"{path} is from a later release; upgrade fundusfast")
        require(stored is not None, f"{self.run} holds a finished run; choose another folder")
        changes = [
            f"its {name} differ"
            if name in ("data", "frozen weights")
            else f"{name} was {value}, not {self.identity[name]}"
            for name, value in stored.items()
            if self.identity.get(name, value) != value
        ]
        require(not changes, f"cannot resume {self.run}, as it is another run: {'; '.join(changes)}")
        self.last = last_epoch(self.state)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            way_on = f"{self.run / CHECKPOINT} holds {self.last}; `--resume` goes on from there" if self.last else ""
            if self.last is None and self.metrics is None:
                shutil.rmtree(self.run / "tensorboard", ignore_errors=True)
                for name in ("splits.csv", CHECKPOINT):
                    (self.run / name).unlink(missing_ok=True)
            if isinstance(error, TrainingError | OSError):
                raise TrainingError(f"{error}. {way_on}" if way_on else str(error)) from error
            if way_on:
                logger.warning("%s", way_on)
            raise


class FirstStage:
    """The checkpoint of a first stage, for runs that differ only after it. The second starts where the first got to."""

    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.checkpoints = Checkpoints(folder, {k: v for k, v in identity.items() if k not in ("copula", "baseline")})

    def state(self) -> dict[str, Any] | None:
        with suppress(InputError):  # that of other settings is only overwritten
            self.checkpoints.read()
            return self.checkpoints.state
        return None

    def save(self, state: dict[str, Any]) -> None:
        if not state["progress"]["kept"]:
            self.checkpoints.save(state)


def last_epoch(state: dict[str, Any] | None) -> str | None:
    return None if state is None else "{stage} epoch {epoch}".format(**state["progress"]["history"][-1])
