"""`fundusfast doctor` and `fundusfast bench`."""

from typing import Annotated, Literal

from typer import Exit, Option

from fundusfast.cli.options import Device, Precision
from fundusfast.cli.output import print_table, say
from fundusfast.progress import track


def doctor(precision: Precision = "auto", device: Device = "auto") -> None:
    """Show the backend that each op uses here, and check it against its float64 reference."""
    from fundusfast.data.loader import choose_loader
    from fundusfast.diagnostics import accuracy, machine

    where = machine.choose_device(device)
    dtype = machine.choose_dtype(precision, where)
    facts = machine.describe(where) | {"precision": machine.name_of(dtype), "loader": choose_loader("auto", where)}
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
    size: Annotated[Literal["small", "paper"], Option(help="paper: a batch of the papers' models.")] = "paper",
    compiled: Annotated[bool, Option("--compile/--no-compile", help="Also time torch.compile.")] = True,
    seconds: Annotated[float, Option(min=0, help="For each op and variant.")] = 1.0,
    precision: Precision = "auto",
    device: Device = "auto",
) -> None:
    """Time each op, forward and backward, against plain PyTorch."""
    from fundusfast.diagnostics import benchmark, machine, timing

    where = machine.choose_device(device)
    dtype = machine.choose_dtype(precision, where)
    names = ["fundusfast", "eager", "compiled"] if compiled else ["fundusfast", "eager"]
    results = track(benchmark.run(size, where, dtype, compiled, seconds), "Timing", len(benchmark.workloads(size)))
    rows = [[name, *(f"{m[n]['ms']:.3g}" for n in names), f"{timing.speedup(m):.2f}×"] for name, m in results]
    title = f"Milliseconds, forward and backward, on {machine.describe(where)['device']}, {machine.name_of(dtype)}"
    print_table(title, ["op", *names, "speed-up"], rows)
    if where.type == "cpu":
        say("Triton does not run on a CPU: lap_flatten is the reference here, and LoRA runs on PyTorch's leaf ops.")
