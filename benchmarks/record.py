"""Results files: one JSON file for a machine, with its versions. It imports no torch."""

import datetime
import json
import re
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / "results"


def path_for(machine: dict[str, str], suffix: str) -> Path:
    device = re.sub(r"\W+", "-", re.sub(r"\(\w+\)|@.*", "", machine["device"].split(",")[0]).strip().lower())
    return FOLDER / f"{device}{suffix}.json"


def write(out: Path, machine: dict[str, str], **parts: object) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"date": datetime.date.today().isoformat(), "machine": machine, **parts})
    rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.4g}"))
    out.write_text(json.dumps(rounded, indent=1) + "\n")
