"""The `fundusfast` command."""

import logging
import sys

from typer import Typer

from fundusfast.cli import check, demo, diagnose, export, study, train, use
from fundusfast.errors import FundusfastError
from fundusfast.progress import speaks

app = Typer(
    help="Train and use CdCL and OU-CoViT on retinal images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks would print local variables, which hold patients' data
)
app.add_typer(train.app, name="train")
app.add_typer(study.app, name="study")
_USING = use.evaluate, use.predict, export.export, export.import_cdcl
for command in (check.check, *_USING, demo.demo, diagnose.doctor, diagnose.bench):
    app.command()(command)


def main() -> None:
    logger = logging.getLogger("fundusfast")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO if speaks() else logging.ERROR)
    logger.propagate = False
    try:
        app(prog_name="fundusfast")
    except (FundusfastError, OSError) as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:  # a machine that only predicts has few of our dependencies
        sys.exit(f"Error: this command needs a package that is not installed: {error}")
