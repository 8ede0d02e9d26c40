"""`fundusfast study`. Each command takes the options of its `train` command, less those that the study varies."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer

from fundusfast.cli import train
from fundusfast.cli.options import names
from fundusfast.cli.output import print_table, say
from fundusfast.errors import InputError
from fundusfast.progress import speaks
from fundusfast.training.settings import CdCLSettings, OUCoViTSettings

if TYPE_CHECKING:
    from fundusfast.training.comparisons import Comparison

app = Typer(
    help="Run a paper's comparison, and write its table and report. Run it again to go on.", no_args_is_help=True
)

Out = Annotated[Path, Option(help="The study's folder.", show_default=False)]


def _study(help: str) -> Any:
    return Option(help=help, rich_help_panel="Study")


Methods = Annotated[str | None, _study("Only these rows of the table, separated by commas.")]


def _with_options_of(command: Callable[..., None], *varied: str) -> Callable[[Any], Any]:
    """Puts the command's parameters in the place of `**options`."""

    def extend(function: Any) -> Any:
        own = {name: p for name, p in inspect.signature(function).parameters.items() if name != "options"}
        theirs = inspect.signature(command).parameters
        parameters = {name: p for name, p in theirs.items() if name not in (*varied, "resume")} | own
        function.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters.values()])
        function.__annotations__ = {name: p.annotation for name, p in parameters.items()}
        return function

    return extend


@app.command()
@_with_options_of(train.oucovit, "rank", "fold", "patience", "cnn")
def oucovit(
    out: Out,
    ranks: Annotated[str, _study("LoRA's ranks, separated by commas.")] = "4,8,16",
    folds: Annotated[int, _study("Run this many of the five folds. A split column is not used.")] = 5,
    cnn: Annotated[str | None, _study("Also train this timm CNN, without and with the copula.")] = None,
    methods: Methods = None,
    **options: Any,
) -> None:
    """LoRA alone, with adapters, with the copula and with both, over ranks and five folds."""
    settings = train.settings_of(OUCoViTSettings, options | {"out": out})
    from fundusfast.training.comparisons import oucovit_comparison

    _run(oucovit_comparison(settings, _numbers(int, "--ranks", ranks), folds, cnn), methods)


@app.command()
@_with_options_of(train.cdcl, "seed", "baseline", "scale_bias_correction", "global_branch")
def cdcl(
    out: Out,
    seeds: Annotated[str, _study("Separated by commas.")] = "0,1,2",
    ratios: Annotated[str, _study("Also train CdCL at these values of r, beside --ratio.")] = "3,4,5",
    methods: Methods = None,
    **options: Any,
) -> None:
    """Source only, target only, source then target, CdCL and its three ablations, over r and seeds."""
    settings = train.settings_of(CdCLSettings, options | {"out": out})
    from fundusfast.training.comparisons import cdcl_comparison

    _run(cdcl_comparison(settings, _numbers(float, "--ratios", ratios), _numbers(int, "--seeds", seeds)), methods)


def _numbers[Number: (int, float)](kind: type[Number], option: str, text: str) -> list[Number]:
    try:
        return [kind(number) for number in names(text)]
    except ValueError:
        raise InputError(f"{option} must be like 1,2,3, not {text!r}") from None


def _run(comparison: "Comparison", methods: str | None) -> None:
    from fundusfast.evaluation.wording import as_text
    from fundusfast.training.study import study

    table = study(comparison.only(names(methods)))
    if speaks():
        titles = {"value": f"Means over {comparison.over}s, with 95% intervals", "difference": "Paired differences"}
        for column, title in titles.items():
            if len(cells := as_text(table, column)):
                print_table(title, ["", *cells], cells.itertuples())
        say(f"The study is in {comparison.variants[0].settings.out}")
