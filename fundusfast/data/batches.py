"""An epoch's batches, decided by the seed and the epoch alone, and drawn only when they are asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fundusfast.data.augmentation import Augmentation, Views
from fundusfast.data.manifest import Manifest
from fundusfast.data.patients import pair_eyes, paired
from fundusfast.data.preprocessing import Preprocessing


@dataclass(frozen=True)
class Batch:
    streams: list[Views]
    labels: list[np.ndarray]

    def parts(self, rank: int, processes: int, most: int | None) -> list["Batch"]:
        """One process's share, in pieces of up to `most` samples. The first is the largest."""
        share = np.arange(rank, len(self.labels[0]), processes)
        if not len(share):  # each process must take part in a step; with no labels, it adds nothing
            stand_in = self._take(np.arange(1))
            return [Batch(stand_in.streams, [np.full_like(part, np.nan) for part in stand_in.labels])]
        return [self._take(share[i : i + (most or len(share))]) for i in range(0, len(share), most or len(share))]

    def _take(self, samples: np.ndarray) -> "Batch":
        streams = [Views([s.files[i] for i in samples], s.warp[samples], s.colour[samples]) for s in self.streams]
        return Batch(streams, [part[samples] for part in self.labels])


@dataclass(frozen=True)
class Epoch:
    order: np.ndarray
    batch_size: int
    batch: Callable[[np.ndarray], Batch]

    def __len__(self) -> int:
        return -(-len(self.order) // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return (self.batch(self.order[i : i + self.batch_size]) for i in range(0, len(self.order), self.batch_size))


@dataclass(frozen=True)
class Sampler:
    batch_size: int
    seed: int
    augmentation: Augmentation
    canvas: Preprocessing

    def images(self, target: Manifest, source: Manifest | None, epoch: int) -> Epoch:
        """A stream of target images and, to mix with them, one of source images; with the labels of each."""
        chosen = [np.arange(len(target))]
        if source is not None:
            chosen.append(np.resize(self._shuffled(len(source), epoch, 3), len(target)))
        domains = [(d.files, d.labels.to_numpy(np.float32)) for d in (target, source) if d is not None]

        def batch(chunk: np.ndarray) -> Batch:
            made = Batch([], [])
            for stream, ((files, labels), samples) in enumerate(zip(domains, chosen, strict=True), 1):
                made.streams.append(
                    self.augmentation.views(files, samples[chunk], [self.seed, epoch, stream], self.canvas)
                )
                made.labels.append(labels[samples[chunk]])
            return made

        return Epoch(self._shuffled(len(target), epoch), self.batch_size, batch)

    def pairs(self, manifest: Manifest, epoch: int) -> Epoch:
        """A stream of left eyes and one of right eyes; with the continuous labels and the binary ones."""
        files, pairs = manifest.files, pair_eyes(manifest)
        labels = paired(manifest.labels.to_numpy(np.float32), pairs, manifest.continuous)
        # The other eye stands in for an absent one. Its labels are NaN, so it adds nothing to the loss.
        images = np.where(pairs < 0, pairs[:, ::-1], pairs)

        def batch(chunk: np.ndarray) -> Batch:
            streams = [
                self.augmentation.views(files, eye, [self.seed, epoch, 1], self.canvas) for eye in images[chunk].T
            ]
            return Batch(streams, [part[chunk] for part in labels])

        return Epoch(self._shuffled(len(pairs), epoch), self.batch_size, batch)

    def _shuffled(self, count: int, *key: int) -> np.ndarray:
        return np.random.default_rng([self.seed, *key]).permutation(count)
