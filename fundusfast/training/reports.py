"""What the report of a run, and of a study, holds. No image, file name or patient is in one, unless asked for."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from fundusfast.data.images import read_image
from fundusfast.data.manifest import EYES, Manifest
from fundusfast.evaluation import figures
from fundusfast.evaluation.bootstrap import RESAMPLES
from fundusfast.evaluation.columns import point_columns
from fundusfast.evaluation.metrics import Scored
from fundusfast.evaluation.page import Picture, Section, facts, render
from fundusfast.evaluation.wording import as_text, metrics_as_text, with_interval
from fundusfast.training.config import RunConfig
from fundusfast.training.run_folder import Finished

_INTERVALS = f"In brackets, 95% intervals from {RESAMPLES:,} resamples of the patients."
_MOST_CHARTED = 12  # labels


def run_report(run: Finished, cases: int) -> bytes:
    metrics, config, (split, scored) = run.metrics, run.config, list(run.scored.items())[-1]
    note = f"{_INTERVALS} Thresholds were chosen on val. A metric is undefined where the labels have one class."
    if len(config.binary) > 1:
        mean = metrics["mean"][split]
        note += f" mAP: {with_interval(mean['ap'], mean['ap_lower'], mean['ap_upper'])}."
    sections = [
        Section(f"Metrics on the {split} split", note, metrics_as_text(metrics[split])),
        _predictions(f"Predictions on the {split} split", {"": scored}),
        Section(
            "Learning curves", "Each stage has its own loss.", pictures=figures.learning_curves(metrics["history"])
        ),
        *_inner_workings("Inside the model", [run]),
    ]
    if cases:
        sections.append(
            Section("The largest errors", "This part identifies patients.", pictures=_worst(scored, config, cases))
        )
    name = config.settings.get("baseline") or {"cdcl": "CdCL", "oucovit": "OU-CoViT"}.get(config.method, "A CNN")
    return render(
        f"{name} on {', '.join(config.labels)}", [*sections, facts("Settings", config.settings), _machine(run)]
    )


def study_report(
    runs: Mapping[str, Sequence[Finished]], table: pd.DataFrame, over: str, against: Mapping[str, str]
) -> bytes:
    first = next(iter(runs.values()))
    means = f"Test metrics, as means over {len(first)} {over}s. {_INTERVALS}"
    means += " The seeds are resampled too." if over == "seed" else ""
    sections = [Section("Results", means, as_text(table, "value"), figures.forests(table, "value"))]
    if len(differences := as_text(table, "difference")):
        note = "Each pair is resampled together. The intervals are not adjusted for the number of comparisons."
        sections.append(Section("Paired differences", note, differences, figures.forests(table, "difference")))
    for eye in (eye for eye in EYES if (table["eye"] == eye).any()):
        sections.append(Section(f"The {eye} eye", table=as_text(table[table["eye"] == eye].assign(eye=""), "value")))
    pooled = {name: _pooled([run.scored["test"] for run in found]) for name, found in runs.items()}
    main = [name for name in runs if against[name] == name] or list(runs)[:1]
    sections.append(_predictions(f"Predictions, pooled over {over}s", pooled, main))
    for name in main:
        curves = figures.learning_curves(runs[name][0].metrics["history"])
        sections.append(
            Section(
                f"Learning curves of {name}", f"Its first {over}; each run has a report of its own.", pictures=curves
            )
        )
        sections += _inner_workings(f"Inside {name}", runs[name])
    settings = pd.DataFrame({name: found[0].config.settings for name, found in runs.items()}, dtype=object).drop(over)
    varied = settings.astype(str).fillna("None").nunique(axis=1) > 1
    sections += [Section("How the methods differ", table=settings[varied].T)] if varied.any() else []
    sections += [facts("Settings that they share", settings[~varied].iloc[:, 0].to_dict()), _machine(first[0])]
    return render(f"A study of {', '.join(first[0].config.labels)}", sections)


def _predictions(title: str, methods: Mapping[str, Scored], main: Sequence[str] = ("",)) -> Section:
    columns = {method: list(scored.columns()) for method, scored in methods.items()}
    first = next(iter(columns.values()))
    common = sorted(range(len(first)), key=lambda i: -first[i].y.sum() if first[i].binary else -np.inf)[:_MOST_CHARTED]
    pictures: list[Picture] = []
    for i in sorted(common):
        pictures += figures.label_charts(
            {method: columns[method][i] for method in (methods if first[i].binary else main)}
        )
    return Section(
        title, f"Of the {_MOST_CHARTED} most common labels." if len(first) > len(common) else "", None, pictures
    )


def _inner_workings(title: str, runs: Sequence[Finished]) -> list[Section]:
    config, pictures = runs[0].config, []
    gammas = {
        "Γ of the copula loss": [run.config.gamma for run in runs],
        "Γ of the final model on val": [(run.config.joint or {}).get("gamma") for run in runs],
    }
    for name, matrices in gammas.items():
        if None not in matrices:
            caption = name + (f", mean of {len(runs)} runs" if len(runs) > 1 else "")
            pictures.append(figures.heat_map(caption, np.array(matrices).mean(0), config.copula_columns))
    if weights := [run.fusion for run in runs if run.fusion is not None]:
        pictures.append(figures.fusion_weights(np.concatenate(weights)))
    return [Section(title, pictures=pictures)] if pictures else []


def _machine(run: Finished) -> Section:
    return facts("Machine and versions", run.metrics["machine"])


def _pooled(runs: Sequence[Scored]) -> Scored:
    rows, labels = (
        pd.concat([getattr(run.manifest, part) for run in runs], ignore_index=True) for part in ("rows", "labels")
    )
    manifest = runs[0].manifest
    return Scored(
        Manifest(manifest.source, rows, labels, manifest.continuous), np.concatenate([run.outputs for run in runs])
    )


def _worst(scored: Scored, config: RunConfig, count: int) -> Iterator[Picture]:
    """By the largest of an image's errors: in standard deviations of a continuous label, or in probability."""
    predicted: Any = pd.DataFrame(point_columns(scored.outputs, config.labels, len(config.continuous)))
    labels = scored.manifest.labels.reset_index(drop=True)
    spread = [config.label_scale.get(name, {"std": 1})["std"] for name in labels]
    errors = ((predicted - labels).abs() / spread).dropna(how="all")
    for at in errors.max(axis=1).nlargest(count).index:
        row, name = scored.manifest.rows.iloc[at], errors.loc[at].idxmax()
        image = ImageOps.contain(Image.fromarray(read_image(row["path"], config.preprocessing)), (280, 280))
        image.save(content := io.BytesIO(), "JPEG", quality=90)
        who = ", ".join(filter(None, (row["image"], row["patient"] and f"patient {row['patient']}", row["eye"])))
        yield Picture(
            f"{who}: {name} {labels[name][at]:.4g}, predicted {predicted[name][at]:.3g}", content.getvalue(), "jpeg"
        )
