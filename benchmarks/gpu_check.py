"""The GPU check: build, test, sanitise, benchmark, and write one results file, within a time limit.

It needs no network and no installed fundusfast. Each step is a process of its own, so a crash costs only
that step. `--rehearse` runs the same steps small and, without a GPU, on the CPU.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ElementTree
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import record

ROOT = Path(__file__).resolve().parent.parent
GROUPS = ("ops", "oucovit", "cdcl", "fuse")
TESTS = ("tests/kernels", "tests/test_loaders.py")
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:benchmark", "--tb=short")
DESCRIBE = "import json; from fundusfast.diagnostics.machine import *; print(json.dumps(describe(choose_device())))"


@dataclass
class Check:
    seconds: float
    steps: dict[str, dict[str, Any]] = field(default_factory=dict)
    start: float = field(default_factory=time.monotonic)

    def run(self, name: str, command: list[str], until: float, **environment: str) -> str:
        """Runs a step, at most until the share `until` of the whole time has passed. Returns what it printed."""
        began = time.monotonic()
        with tempfile.TemporaryFile("w+") as log:
            process = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | environment, stdout=log, stderr=log, start_new_session=True
            )
            try:
                code = process.wait(max(0, self.start + until * self.seconds - began))
                status = "ok" if code == 0 else "failed"
            except subprocess.TimeoutExpired:
                status = "out of time"
                process.send_signal(signal.SIGINT)  # pytest then reports the tests that it has run
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with the workers that it started
            log.seek(0)
            output = log.read()
        self.steps[name] = {"status": status, "seconds": round(time.monotonic() - began, 1)}
        if status != "ok":
            self.steps[name]["output"] = output[-20_000:].replace(str(ROOT), ".")
        print(f"{name}: {status}, {self.steps[name]['seconds']} s", flush=True)
        return output

    def test(self, name: str, command: list[str], until: float, **environment: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.xml")
            self.run(name, [*command, f"--junitxml={report}"], until, **environment)
            if report.exists():
                cases = list(ElementTree.parse(report).iter("testcase"))
                failed = [c.get("name") for c in cases if c.find("failure") is not None or c.find("error") is not None]
                skipped = sum(c.find("skipped") is not None for c in cases)
                self.steps[name] |= {"passed": len(cases) - len(failed) - skipped, "skipped": skipped, "failed": failed}


def json_lines(output: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"') and line.endswith("}")]


def check_everything(check: Check, on_gpu: bool, rehearse: bool) -> list[dict[str, Any]]:
    """Returns the benchmarks' rows."""
    build = [sys.executable, "setup.py", "--quiet", "build_ext"] + ([] if rehearse else ["--inplace"])
    with tempfile.TemporaryDirectory() as folder:  # a rehearsal must not replace an extension that is in use
        kind = "cuda" if on_gpu or shutil.which("nvcc") else "cpu"
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for CMake
        environment = {"FUNDUSFAST_BUILD": kind, "PATH": path} | ({"CUDAARCHS": "80"} if rehearse else {})
        check.run("build", [*build, "--build-lib", folder, "--build-temp", folder], 0.2, **environment)

    def benchmark(group: str, *options: str) -> list[str]:
        size = ["--size", "tiny", "--seconds", "0"] if rehearse else ["--seconds", "0.5"]
        return [sys.executable, "-m", "benchmarks.run", group, *size, *options]

    groups = ("ops", "oucovit") if rehearse else GROUPS
    cores = len(os.sched_getaffinity(0))
    workers = ["-n", str(min(8, cores // 2))] if find_spec("xdist") and cores >= 4 else []
    marked = [*PYTEST, "tests/kernels", "-m", "sanitize"]
    sanitizer = shutil.which("compute-sanitizer") if on_gpu else None
    # Nothing is timed yet, so these share the machine; the warm-ups fill torch.compile's cache on disk.
    with ThreadPoolExecutor(8 if cores >= 8 else 1) as pool:
        jobs = [
            pool.submit(check.test, "kernel tests", marked if rehearse else [*PYTEST, *TESTS, *workers], 0.6),
            pool.submit(check.run, "doctor", [sys.executable, "-m", "fundusfast", "doctor"], 0.6),
        ]
        if sanitizer:
            # Without the caching allocator each tensor is its own allocation, so an overrun is caught.
            command = [sanitizer, "--tool", "memcheck", "--error-exitcode", "1", "--report-api-errors", "no", *marked]
            jobs.append(pool.submit(check.test, "sanitizer", command, 0.6, PYTORCH_NO_CUDA_MEMORY_CACHING="1"))
        else:
            check.steps["sanitizer"] = {"status": "skipped", "reason": "it needs a GPU and compute-sanitizer"}
        for group in [] if rehearse else groups:
            jobs.append(pool.submit(check.run, f"warm up {group}", benchmark(group, "--seconds", "0"), 0.6))
    for job in jobs:
        job.result()

    loading = [sys.executable, "-m", "benchmarks.loading", "--wait", "--rounds", "1"]
    loading += (
        ["--size", "32", "32", "--backbone", "test_efficientnet", "--copies", "4"] if rehearse else ["--copies", "160"]
    )
    waits = json_lines(check.run("waiting for data", loading, 0.66))
    check.steps["waiting for data"]["results"] = waits

    both_eyes = [sys.executable, "-m", "benchmarks.both_eyes", *(["test_vit"] if rehearse else [])]
    served = json_lines(check.run("both eyes", both_eyes, 0.69))
    check.steps["both eyes"]["results"] = served

    rows = []
    timed = [(group, []) for group in ("bandwidth", *groups)]
    timed += [(group, ["--graphs"]) for group in ("oucovit", "cdcl") if on_gpu]
    for done, (group, options) in enumerate(timed, 1):
        # What did not compile in time is still timed against eager PyTorch.
        warm = check.steps.get(f"warm up {group}", {}).get("status") == "ok" or (rehearse and group == "oucovit")
        command = benchmark(group, "--compile" if warm else "--no-compile", *options)
        name = " ".join(["benchmark", group, *options])
        rows += json_lines(check.run(name, command, 1 - 0.05 * (len(timed) - done)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="the results file; by default benchmarks/results/DEVICE.json")
    parser.add_argument("--seconds", type=float, default=460, help="the time limit")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()

    check = Check(options.seconds)
    machine = next(iter(json_lines(check.run("describe", [sys.executable, "-c", DESCRIBE], 0.2))), None)
    if machine is None:
        sys.exit(check.steps["describe"]["output"])
    on_gpu = "cuda" in machine
    if not on_gpu and not options.rehearse:
        sys.exit("torch sees no GPU. To try the check on the CPU: make gpu-check ARGS=--rehearse")
    rows = check_everything(check, on_gpu, options.rehearse)

    rows = [{key: value for key, value in row.items() if key != "machine"} for row in rows]
    parts = {"rehearsal": options.rehearse, "steps": check.steps, "benchmarks": rows}
    out = options.out or record.path_for(machine, "-rehearsal" if options.rehearse else "")
    record.write(out, machine, **parts)

    bad = {name: step for name, step in check.steps.items() if step["status"] not in ("ok", "skipped")}
    for name, step in bad.items():
        print(f"\n--- {name}: {step['status']}\n{step['output'][-1500:]}")
    for row in rows:
        times = ", ".join(f"{name} {variant['ms']:.3g}" for name, variant in row["variants"].items())
        print(f"{row['speedup']:6.2f}x  {row['workload']}: {times} ms")
    print(f"Wrote {out} after {time.monotonic() - check.start:.0f} s; not ok: {', '.join(bad) or 'nothing'}")
    sys.exit(bool(bad))


if __name__ == "__main__":
    main()
