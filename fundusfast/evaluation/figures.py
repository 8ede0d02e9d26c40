"""A report's charts, as SVG."""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import expit
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_curve

from fundusfast.evaluation.metrics import Column, mean_of
from fundusfast.evaluation.page import Picture
from fundusfast.evaluation.wording import headline

# A label is text, never mathematics; and the browser draws it, so any script shows.
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 10,
    "legend.fontsize": 8,
}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "svg.hashsalt": "", "font.family": "sans-serif"}
_GUIDE: Any = {"color": "0.6", "linewidth": 0.8, "linestyle": "--", "zorder": 0}
_MOST_POINTS = 3000


def chart(title: str, draw: Callable[..., None], *arguments: Any, size: tuple[float, float] = (3.7, 3.1)) -> Picture:
    with _styled():
        figure = Figure(size, layout="constrained")
        draw(figure.add_subplot(), *arguments)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return Picture(title, svg.getvalue())


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # from the font that only measures the text
        yield


def learning_curves(history: Sequence[Mapping[str, Any]]) -> Iterator[Picture]:
    """The loss; each continuous label's MAE; and the binary labels' mean AP and cross entropy."""
    series = {"Training loss": [epoch["loss"] for epoch in history]}
    labels = history[0]["val"]
    for name in (name for name in labels if "mae" in labels[name]):
        series[f"Val {name} MAE"] = [epoch.get("val", {}).get(name, {}).get("mae") for epoch in history]
    for key, title in (("ap", "Val mAP"), ("ce", "Val cross entropy")):
        series[title] = [mean_of(epoch.get("val", {}), key) for epoch in history]
    stages = np.array([epoch["stage"] for epoch in history])

    def draw(axes: Any, values: np.ndarray) -> None:
        for number, stage in enumerate(dict.fromkeys(stages)):
            if len(at := np.flatnonzero((stages == stage) & ~np.isnan(values))):
                axes.plot(at + 1, values[at], f"C{number}.-", label=stage)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()

    for title, values in series.items():
        if any(value is not None for value in values):
            yield chart(title, draw, np.array(values, float))


def label_charts(methods: Mapping[str, Column]) -> Iterator[Picture]:
    """Of one label, with a line for each method. A continuous label has a chart for each."""
    first = next(iter(methods.values()))
    if first.both_classes:
        for title, draw in (("ROC", _roc), ("precision and recall", _precision_recall), ("calibration", _calibration)):
            yield chart(f"{first.name}: {title}", draw, methods)
    elif not first.binary and len(first.y) > 1:
        for method, column in methods.items():
            yield chart(f"{first.name}: Bland–Altman{method and f', {method}'}", _bland_altman, column)


def _lines(axes: Any, methods: Mapping[str, Column]) -> Iterator[tuple[Column, dict[str, Any]]]:
    for number, (method, column) in enumerate(methods.items()):
        yield (
            column,
            {"label": method, "color": f"C{number}", "linestyle": ("-", ":")[number // 10 % 2], "linewidth": 1.3},
        )
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def _roc(axes: Any, methods: Mapping[str, Column]) -> None:
    for column, style in _lines(axes, methods):
        axes.plot(*roc_curve(column.y, column.output)[:2], **style)
        if len(methods) == 1 and column.threshold is not None:
            found: Any = column.metrics()
            axes.plot(1 - found["specificity"], found["sensitivity"], "ko", label="threshold chosen on val")
    axes.plot([0, 1], [0, 1], **_GUIDE)
    axes.set(xlabel="1 − specificity", ylabel="sensitivity")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right")


def _precision_recall(axes: Any, methods: Mapping[str, Column]) -> None:
    for column, style in _lines(axes, methods):
        precision, recall, _ = precision_recall_curve(column.y, column.output, drop_intermediate=True)
        axes.plot(recall, precision, drawstyle="steps-post", **style)
    axes.axhline(column.y.mean(), **_GUIDE)
    axes.set(xlabel="recall", ylabel="precision")


def _calibration(axes: Any, methods: Mapping[str, Column]) -> None:
    for column, style in _lines(axes, methods):
        bins = int(np.clip(len(column.y) // 20, 2, 10))
        observed, predicted = calibration_curve(column.y, expit(column.output), n_bins=bins, strategy="quantile")
        axes.plot(predicted, observed, marker=".", **style)
    axes.plot([0, 1], [0, 1], **_GUIDE)
    axes.set(xlabel="predicted probability, in bins of equal count", ylabel="share positive")


def _bland_altman(axes: Any, column: Column) -> None:
    mean, difference = (column.output + column.y) / 2, column.output - column.y
    axes.plot(mean, difference, ".", markersize=3, alpha=0.5, rasterized=len(mean) > _MOST_POINTS)
    bias, reach = difference.mean(), 1.96 * difference.std(ddof=1)
    for name, level in (("+1.96 SD", bias + reach), ("bias", bias), ("−1.96 SD", bias - reach)):
        axes.axhline(level, **_GUIDE | {"color": "0.2"})
        axes.annotate(
            f"{name}\n{level:.3g}", (1.02, level), xycoords=("axes fraction", "data"), va="center", fontsize=8
        )
    axes.set(xlabel="mean of predicted and measured", ylabel="predicted − measured")


def heat_map(title: str, gamma: np.ndarray, names: Sequence[str]) -> Picture:
    def draw(axes: Any) -> None:
        axes.figure.colorbar(axes.imshow(gamma, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="none"), shrink=0.8)
        short = [name if len(name) < 24 else f"{name[:14]}…{name[-6:]}" for name in names]
        axes.set_xticks(range(len(names)), short, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), short)
        for (row, column), value in np.ndenumerate(gamma) if len(names) <= 10 else ():
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", color="w" if abs(value) > 0.6 else "k")

    side = min(12, 2 + 0.35 * len(names))
    return chart(title, draw, size=(side + 0.7, side))


def fusion_weights(local: np.ndarray) -> Picture:
    def draw(axes: Any) -> None:
        axes.hist(local, np.linspace(0, 1, 41))
        axes.set(xlabel="weight of the local branch; the rest is the global", ylabel="images")

    return chart(f"Fusion weights, mean {local.mean():.2f}", draw)


def forests(table: pd.DataFrame, column: str) -> Iterator[Picture]:
    """For each of a study's headline metrics, every method's "value" or "difference", with its interval."""

    def draw(axes: Any, rows: pd.DataFrame) -> None:
        axes.hlines(rows["method"], rows[f"{column}_lower"], rows[f"{column}_upper"])
        axes.plot(rows[column], rows["method"], "o")
        axes.invert_yaxis()
        axes.locator_params(axis="x", nbins=4)
        if column == "difference":
            axes.axvline(0, **_GUIDE)

    for label, metric, title in headline(table):
        rows = table[(table["label"] == label) & (table["metric"] == metric) & (table["eye"] == "")].dropna(
            subset=column
        )
        if len(rows):
            yield chart(title, draw, rows, size=(3.7, 0.8 + 0.24 * len(rows)))
