"""Runs the commands as a user does."""

import json
import logging
import sys

import pandas as pd
import pytest

from fundusfast.cli.main import main

COMMON = ("--no-pretrained", "--image-size", "32x48", "--epochs", 1, "--batch-size", 16, "--no-report")
OUCOVIT = ("--continuous", "AL", "--binary", "HM", "--backbone", "test_vit", "--warmup-epochs", 1, *COMMON)
CDCL = ("--labels", "DR, AMD", "--backbone", "test_efficientnet", *COMMON)


def run(*arguments):
    """The exit status: 0, another number, or the error message."""
    logger = logging.getLogger("fundusfast")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit:  # noqa: PT012
        patch.setattr(sys, "argv", ["fundusfast", *map(str, arguments)])
        for name in ("handlers", "propagate"):
            patch.setattr(logger, name, getattr(logger, name))
        main()
    return exit.value.code


def assert_same_metrics(found, expected, rtol):
    pd.testing.assert_frame_equal(
        pd.DataFrame(found, dtype=float), pd.DataFrame(expected, dtype=float), rtol=rtol, atol=0
    )


def read(path):
    return json.loads(path.read_text()) if path.suffix == ".json" else pd.read_csv(path, dtype={"patient": str})
