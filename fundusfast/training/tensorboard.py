"""Each epoch's figures, for TensorBoard."""

import importlib.util
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fundusfast.errors import require


def require_installed() -> None:
    found = importlib.util.find_spec("tensorboard") is not None
    require(found, '`--tensorboard` needs the extra "tensorboard": pip install ".[tensorboard]"')


@contextmanager
def writer(run: Path, history: list[dict[str, Any]]) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a listener for the trainer. A resumed run writes its log afresh, so that it has each epoch once."""
    from torch.utils.tensorboard import SummaryWriter

    def write(epoch: int) -> None:
        record = history[epoch - 1]
        log.add_scalar(f"loss/{record['stage']}", record["loss"], epoch)
        for label, metrics in record.get("val", {}).items():
            for key in ("mae", "mse", "auc", "ap", "ce"):
                if metrics.get(key) is not None:
                    log.add_scalar(f"val {key}/{label}", metrics[key], epoch)
        log.flush()

    shutil.rmtree(run / "tensorboard", ignore_errors=True)
    with SummaryWriter(str(run / "tensorboard")) as log:
        for epoch in range(1, len(history) + 1):
            write(epoch)
        yield lambda _: write(len(history))
