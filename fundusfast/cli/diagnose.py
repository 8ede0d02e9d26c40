"""`fundusfast doctor` and `fundusfast bench`."""

import importlib.util
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, Literal

from typer import Exit, Option

from fundusfast.cli.options import Device, Precision, names
from fundusfast.cli.output import print_table, say
from fundusfast.errors import require
from fundusfast.progress import track


def doctor(precision: Precision = "auto", device: Device = "auto") -> None:
    """Show the backend that each op uses here, and check it against its float64 reference."""
    import torch

    from fundusfast.data.loader import choose_loader
    from fundusfast.diagnostics import accuracy, machine
    from fundusfast.kernels.extension import has_attention

    where = machine.choose_device(device)
    dtype = machine.choose_dtype(precision, where)
    facts = machine.describe(where) | {
        "precision": machine.name_of(dtype),
        "loader with no cache": choose_loader("auto", where),
    }
    facts["attention"] = (
        "fundusfast" if where.type == "cpu" and dtype == torch.bfloat16 and has_attention() else "PyTorch"
    )
    for name, value in facts.items():
        say(f"{name:<21}{value}")

    chosen = accuracy.standard_samples()
    checks = [accuracy.check(sample, where, dtype) for sample in track(chosen, "Checking", len(chosen))]
    rows = [
        [
            c.op,
            c.backend,
            f"{c.error:.1e}",
            f"{c.stock_error:.1e}",
            "FAILED" if c.failure else "ok",
            c.reason or "it runs here",
        ]
        for c in checks
    ]
    print_table(
        "\nLargest relative error, forward and backward", ["op", "backend", "ours", "stock", "check", "why"], rows
    )
    failures = [f"{c.op}: {c.failure}" for c in checks if c.failure]
    if failures:
        say("\n".join(failures))
        raise Exit(1)


def bench(
    size: Annotated[
        Literal["auto", "tiny", "small", "paper"],
        Option(help="paper: a batch of the papers' models. auto: that on a GPU, and small on a CPU."),
    ] = "auto",
    parts: Annotated[
        str, Option(help="Any of ops, bandwidth, step and counts, separated by commas.")
    ] = "ops,bandwidth,step,counts",
    models: Annotated[
        str, Option(help="For step and counts: any of oucovit, fuse, inference, cdcl, fuse-cnn and cdcl-inference.")
    ] = "oucovit,cdcl",
    compiled: Annotated[bool, Option("--compile/--no-compile", help="Also time torch.compile.")] = True,
    seconds: Annotated[float, Option(min=0, help="For each workload and variant.")] = 1.0,
    precision: Precision = "auto",
    device: Device = "auto",
) -> None:
    """Time each op, the fused blocks and the models' training steps against stock PyTorch."""
    from fundusfast.diagnostics import machine, steps

    tables: dict[str, Callable[..., None]] = {"ops": _ops, "bandwidth": _bandwidth, "step": _step, "counts": _counts}
    chosen, workloads = _some("--parts", parts, tables), _some("--models", models, steps.WORKLOADS)
    where = machine.choose_device(device)
    size = size if size != "auto" else "paper" if where.type == "cuda" else "small"
    dtype = machine.choose_dtype(precision, where)
    say(f"{machine.describe(where)['device']}, {machine.name_of(dtype)}\n")
    counted = machine.DTYPES["bf16"] if precision == "auto" and where.type == "cpu" else dtype  # as on a GPU
    for part in chosen:
        of_models = part in ("step", "counts")
        for subject in [steps.WORKLOADS[name](steps.SIZES[size]) for name in workloads] if of_models else [size]:
            tables[part](subject, where, counted if part == "counts" else dtype, compiled, seconds)


def _some(option: str, given: str, known: Collection[str]) -> Sequence[str]:
    chosen = names(given)
    require(bool(chosen) and set(chosen) <= set(known), f"{option} must be some of {', '.join(known)}, not {given!r}")
    return chosen


def _ops(size: str, device: Any, dtype: Any, compiled: bool, seconds: float) -> None:
    from fundusfast.diagnostics import benchmark, timing

    variants = ["fundusfast", "eager", "compiled"] if compiled else ["fundusfast", "eager"]
    results = track(benchmark.run(size, device, dtype, compiled, seconds), "Timing", len(benchmark.workloads(size)))
    rows = [
        [name, *(f"{m[v]['ms']:.4g} ({m[v]['peak_mib']:.0f})" for v in variants), f"{timing.speedup(m):.2f}×"]
        for name, m in results
    ]
    print_table("Forward and backward: milliseconds (peak MiB)", ["op", *variants, "speed-up"], rows)
    if device.type == "cpu":
        say("Triton does not run on a CPU: the ops here run on PyTorch's leaves, or if small on their reference.\n")


def _bandwidth(size: str, device: Any, dtype: Any, _: bool, seconds: float) -> None:
    from fundusfast.diagnostics import bandwidth, timing

    rows = [
        [name, *(f"{m[v]['ms']:.4g}" for v in ("fundusfast", "copy")), f"{timing.speedup(m):.0%}"]
        for name, m in bandwidth.run(size, device, dtype, seconds)
    ]
    print_table("Against a copy of the same bytes: milliseconds", ["pass", "fundusfast", "copy", "of its speed"], rows)


def _step(work: Any, device: Any, dtype: Any, compiled: bool, seconds: float) -> None:
    from fundusfast.diagnostics import steps, timing

    say(f"A step of {work.title}")
    for graphs in (False, True) if device.type == "cuda" else (False,):
        found = steps.measure(work, steps.usual_variants(compiled, graphs), device, dtype, seconds)
        rows = [[name, *(f"{m[key]:.1f}" for key in ("ms", "saved_mib", "peak_mib"))] for name, m in found.items()]
        title = "With CUDA graphs" if graphs else f"Speed-up {timing.speedup(found):.2f}×"
        print_table(title, ["variant", "ms", "saved MiB", "peak MiB"], rows)


def _counts(work: Any, _: Any, dtype: Any, *__: Any) -> None:
    from fundusfast.diagnostics import counts, machine, steps

    if importlib.util.find_spec("triton") is None:
        say("No counts: they follow the Triton kernels, and Triton is not installed.")
        return
    variants = steps.usual_variants(compiled=False)
    found = {name: counts.count(work, name, dtype) for name in track(variants, "Counting", len(variants))}
    rows = [[name, *(f"{value:.5g}" for value in figures.values())] for name, figures in found.items()]
    say(f"The GPU's path for a step of {work.title}, in {machine.name_of(dtype)}")
    print_table("Counted, not measured", ["variant", "GFLOP", "GiB moved", "launches", "saved MiB", "peak MiB"], rows)
