"""Metrics as tables of text, for the terminal and the report."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fundusfast.data.manifest import EYES

TITLES = {key: key.upper() for key in ("mae", "mse", "auc", "ap", "ce")}
TITLES |= {key: key for key in ("threshold", "sensitivity", "specificity", "coverage")}


def headline(table: pd.DataFrame) -> list[tuple[str, str, str]]:
    """The pooled columns that a paper's table has, each as label, metric and title."""
    pooled = table[(table["eye"] == "") & table["metric"].isin(["mae", "mse", "auc", "ap", "ce"])]
    several = pooled["label"][pooled["metric"] == "ap"].nunique() > 2  # the mean of one label is that label
    keys = [key for key in dict.fromkeys(zip(pooled["label"], pooled["metric"], strict=True)) if key[0] or several]
    keys.sort(key=lambda key: key[0] != "")
    return [(label, metric, f"{label} {metric.upper()}" if label else f"m{metric.upper()}") for label, metric in keys]


def with_interval(value: float | None, lower: float | None, upper: float | None, sign: str = "") -> str:
    if value is None or np.isnan(value):
        return "undefined"
    ends = "" if lower is None or np.isnan(lower) else f" ({lower:{sign}.3f} to {upper:{sign}.3f})"
    return f"{value:{sign}.3f}{ends}"


def metrics_as_text(metrics: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    """One run's: a row for each label and metric, and a column for both eyes and for each."""
    eyes = [eye for eye in EYES if any(key.endswith(eye) for label in metrics.values() for key in label)]
    rows, labels = [], []
    for name, label in metrics.items():
        for metric in filter(label.__contains__, TITLES):
            keys = {"all": metric, **{eye: f"{metric}_{eye}" for eye in eyes if f"{metric}_{eye}" in label}}
            cells = {
                eye: with_interval(label[k], label.get(f"{k}_lower"), label.get(f"{k}_upper"))
                for eye, k in keys.items()
            }
            rows.append({"images": f"{label['images']:,}", "metric": TITLES[metric], **cells})
            labels.append(name)
    return pd.DataFrame(rows, labels).fillna("")


def as_text(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Methods × `headline`, of the "value" or the "difference"."""
    cells: dict[str, dict[str, str]] = {}
    for label, metric, title in headline(table):
        for _, row in table[(table["label"] == label) & (table["metric"] == metric) & (table["eye"] == "")].iterrows():
            numbers = row[column], row[f"{column}_lower"], row[f"{column}_upper"]
            if column == "value":
                cells.setdefault(row["method"], {})[title] = with_interval(*numbers)
            elif row["against"]:
                cells.setdefault(f"{row['method']} − {row['against']}", {})[title] = with_interval(*numbers, "+")
    return pd.DataFrame.from_dict(cells, orient="index")
