"""Seconds and peak memory to read, validate, split and pair a large manifest.

python -m benchmarks.manifest [ROWS]
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from fundusfast.data.patients import check_patients, pair_eyes, with_splits
from fundusfast.data.problems import Problems
from fundusfast.data.reader import read_manifest


def main():
    rows = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "manifest.csv")
        with path.open("w") as file:
            file.write("image,patient,eye,AL,HM,DR\n")
            for n in range(rows):
                patient, eye = f"{n // 2:07}", "LR"[n % 2]
                file.write(
                    f"images/{patient}_{eye}.jpg,{patient},{eye},{22 + n % 997 / 100:.2f},{n % 7 == 0},{n % 2}\n"
                )
        before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()

        def done(step):
            grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
            print(f"{step}: {time.perf_counter() - start:.1f} s and {grown:.0f} MiB so far")

        manifest = read_manifest(path, ["AL"], ["HM", "DR"], needs=("patient", "eye"))
        done(f"read and validated {rows:,} rows")
        check_patients(manifest := with_splits(manifest, ["HM", "DR"], 0), Problems())
        done("split, and searched for leaks")
        pair_eyes(manifest)
        done("paired")


if __name__ == "__main__":
    main()
