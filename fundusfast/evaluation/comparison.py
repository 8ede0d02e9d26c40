"""Methods side by side: the table of a study."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fundusfast.evaluation.bootstrap import RESAMPLES, Estimate, average, draw_counts, estimate
from fundusfast.evaluation.metrics import Scored

_UNDEFINED = Estimate(np.nan, np.full(RESAMPLES, np.nan))


def compare(runs: Mapping[str, Sequence[Scored]], against: Mapping[str, str], resample_runs: bool) -> pd.DataFrame:
    """A row for each method, label, metric and eye: its mean over the method's runs, and that less another method's.

    The n-th runs of all methods are a pair. With `resample_runs`, as for seeds, the intervals cover them too.
    """
    count = len(next(iter(runs.values())))
    draws = draw_counts(np.random.default_rng(1), RESAMPLES, count) if resample_runs else None
    estimates = iter(estimate([run for method in runs.values() for run in method]))
    found = {name: [next(estimates) for _ in range(count)] for name in runs}
    keys = dict.fromkeys(key for method in found.values() for run in method for key in run)
    rows = []
    for name, method in found.items():
        other = against[name] if against[name] in found and against[name] != name else ""
        for key in keys:
            each = [run.get(key, _UNDEFINED) for run in method]
            values = pd.Series([one.value for one in each])
            row = {"method": name, **key._asdict(), **average(each, draws).entries("value"), "sd": values.std()}
            others = [run.get(key, _UNDEFINED) for run in found[other]] if other else [_UNDEFINED] * count
            difference = average([ours - theirs for ours, theirs in zip(each, others, strict=True)], draws)
            rows.append(row | {"runs": values.count(), "against": other, **difference.entries("difference")})
    table = pd.DataFrame(rows)
    return table.astype({name: float for name in table if name.startswith(("value", "difference"))})
