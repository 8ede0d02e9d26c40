"""Intervals, by resampling patients. Runs that are resampled together see the same patients, so they pair."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from fundusfast.data.manifest import EYES
from fundusfast.evaluation.joint import coverage
from fundusfast.evaluation.metrics import Column, Metrics, Scored

RESAMPLES = 2000
MEAN = ""  # in place of a label: the mean over the binary labels, which for "ap" is the mAP
_WEIGHTS_AT_ONCE = 1 << 18  # they then stay in the cache


class Key(NamedTuple):
    label: str
    metric: str
    eye: str = ""  # both, pooled


@dataclass(frozen=True)
class Estimate:
    value: float  # NaN if undefined
    resamples: np.ndarray  # NaN where a resample has lost one of the classes

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.resamples - other.resamples)

    def interval(self) -> tuple[float, float]:
        """95%, between percentiles. NaN if no two resamples differ: a sensitivity of 1 is not thereby certain."""
        defined = self.resamples[~np.isnan(self.resamples)]
        lower, upper = np.percentile(defined, [2.5, 97.5]) if len(defined) and np.ptp(defined) else (np.nan, np.nan)
        return float(lower), float(upper)

    def entries(self, name: str) -> dict[str, float | None]:
        numbers = zip((name, f"{name}_lower", f"{name}_upper"), (self.value, *self.interval()), strict=True)
        return {key: None if np.isnan(number) else number for key, number in numbers}


def average(estimates: Sequence[Estimate], draws: np.ndarray | None = None) -> Estimate:
    """The mean of those that are defined. `draws` (resamples, estimates) says how often each counts in a resample."""
    values = np.array([estimate.value for estimate in estimates])
    if not (defined := ~np.isnan(values)).any():
        return estimates[0]
    resamples = np.column_stack([estimate.resamples for estimate in estimates])[:, defined]
    if defined.sum() > 1:  # left out instead, a rare and hard label would lift the mean whenever it is absent
        resamples = np.where(np.isnan(resamples), values[defined], resamples)
    weights = np.ones_like(resamples) if draws is None else draws[:, defined]
    return Estimate(float(values[defined].mean()), _ratio((resamples * weights).sum(1), weights.sum(1)))


def estimate(runs: Sequence[Scored]) -> list[dict[Key, Estimate]]:
    """Every metric of each run, pooled and for each eye. An image with no patient is a patient of its own."""
    names = [run.manifest.rows["patient"].mask(lambda p: p == "", "\n" + run.manifest.rows["path"]) for run in runs]
    codes, patients = pd.factorize(pd.concat(names), sort=True)
    owners = np.split(codes, np.cumsum([len(part) for part in names])[:-1])
    columns = [
        (i, eye or "", column)
        for i, run in enumerate(runs)
        for eye in (None, *(EYES if run.manifest.has("eye") else ()))
        for column in run.columns(eye)
    ]
    scorers = [weighted_metrics(column, owners[i][column.images], len(patients)) for i, _, column in columns]
    rng, pieces = np.random.default_rng(0), defaultdict(list)
    at_once = max(16, _WEIGHTS_AT_ONCE // len(patients))
    for start in range(0, RESAMPLES, at_once):
        counts = np.ascontiguousarray(draw_counts(rng, min(at_once, RESAMPLES - start), len(patients)).T)
        for (i, eye, column), score in zip(columns, scorers, strict=True):
            for metric, values in score(counts).items():
                pieces[i, column.name, metric, eye].append(values)

    found: list[dict[Key, Estimate]] = [{} for _ in runs]
    for i, eye, column in columns:
        for metric, value in column.metrics().items():
            resamples = np.concatenate(pieces[i, column.name, metric, eye])
            found[i][Key(column.name, metric, eye)] = Estimate(np.nan if value is None else value, resamples)
    for estimates in found:
        for metric in ("ap", "auc"):
            if labels := [value for key, value in estimates.items() if (key.metric, key.eye) == (metric, "")]:
                estimates[Key(MEAN, metric)] = average(labels)
    return found


def full_metrics(run: Scored, joint: Mapping[str, Any] | None = None) -> tuple[Metrics, dict[str, float | None]]:
    """Each label's metrics with their intervals, also for each eye; and the means over the binary labels.

    With a run's `joint` model, a continuous label also gets the coverage of its 90% prediction intervals.
    """
    metrics: Metrics = {**run.metrics(), MEAN: {}}
    for key, found in estimate([run])[0].items():
        metrics[key.label] |= found.entries("_".join(filter(None, (key.metric, key.eye))))
    for name, threshold in run.thresholds.items():
        metrics[name]["threshold"] = threshold
    for name, share in coverage(run.manifest, run.outputs, run.manifest.continuous, joint).items() if joint else ():
        metrics[name]["coverage"] = share
    means = metrics.pop(MEAN)
    return metrics, means


def draw_counts(rng: np.random.Generator, resamples: int, size: int) -> np.ndarray:
    """(resamples, size): how often each of `size` things comes up in as many draws."""
    return np.array([np.bincount(draws, minlength=size) for draws in rng.integers(size, size=(resamples, size))], float)


def weighted_metrics(
    column: Column, owners: np.ndarray, patients: int
) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """Gives `column.metrics()` for each column of counts (patients, resamples). `owners` are its images' patients.

    scikit-learn's `sample_weight` gives the same, but sorts again for each resample. Here the images are put once
    into the steps between the positives' scores, and a resample is a sparse product.
    """
    terms, positive = column.terms(), column.y == 1
    sums = [np.bincount(owners, part, patients) for t in terms.values() for part in (np.nan_to_num(t), ~np.isnan(t))]
    means = csr_array(np.array(sums, float))
    steps = np.unique(-column.output[positive & column.binary])

    def by_step(images: np.ndarray, side: Literal["left", "right"]) -> csr_array:
        places = steps.searchsorted(-column.output[images], side), owners[images]
        return csr_array((np.ones(images.sum()), places), (len(steps) + 1, patients))

    # A negative that ties with a step's score is called at that step, but counts only half against it.
    positives, reaching, passing = by_step(positive, "left"), by_step(~positive, "left"), by_step(~positive, "right")

    def score(counts: np.ndarray) -> dict[str, np.ndarray]:
        totals = means @ counts
        found = dict(zip(terms, _ratio(totals[::2], totals[1::2]), strict=True))
        if not column.binary:
            return found
        gained = positives @ counts
        true, false, above = (part.cumsum(0) for part in (gained, reaching @ counts, passing @ counts))
        auc = 1 - _ratio((gained * (false + above)).sum(0), 2 * true[-1] * false[-1])
        ap = _ratio((gained * true / np.maximum(true + false, 1)).sum(0), true[-1] * (false[-1] > 0))
        return found | {"auc": auc, "ap": ap}

    return score


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom == 0, np.nan, bottom)
