"""Results files: one JSON file for a machine, with its versions. It imports no torch."""

import datetime
import json
import re
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / "results"


def write(out: Path | None, suffix: str, machine: dict[str, str], **parts: object) -> Path:
    """With no `out`, the file is named after the device."""
    device = re.sub(r"\W+", "-", machine["device"].split(",")[0].lower())
    out = out or FOLDER / f"{device}{suffix}.json"
    out.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"date": datetime.date.today().isoformat(), "machine": machine, **parts})
    rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.4g}"))
    out.write_text(json.dumps(rounded, indent=1) + "\n")
    return out
