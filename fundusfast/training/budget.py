"""`--max-memory` in training: the memory mode and the micro-batch, from trial passes of a sample or two."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from fundusfast.diagnostics import device_memory
from fundusfast.diagnostics.memory import SLACK, in_words
from fundusfast.errors import InputError, require
from fundusfast.evaluation.predictions import forward
from fundusfast.nn.recompute import Memory, set_memory
from fundusfast.ops.backend import fusing_any_size
from fundusfast.training.method import Method
from fundusfast.training.team import Team
from fundusfast.training.weights import changing_state

logger = logging.getLogger("fundusfast")
_WORTH_IT = 4  # samples in a pass. With fewer, recomputing in larger passes is taken to be faster
_HOST_COPIES = 3  # of the trained weights: the best and its successor, and the model file's or a refit's first
_REPORT = 150 * 2**20  # the host's, to import the plotting library and draw


@dataclass(frozen=True)
class _Need:
    """Bytes for a pass of n samples: in training, and in float32 without gradients."""

    fixed: float
    training: float
    scoring: float
    scoring_fixed: float

    def of(self, samples: int) -> float:
        return max(self.fixed + samples * self.training, self.scoring_fixed + samples * self.scoring)

    def most(self, limit: int) -> int:
        return int(min((limit - self.fixed) // self.training, (limit - self.scoring_fixed) // self.scoring))


def fit_in_memory(method: Method, team: Team, dtype: torch.dtype, limit: int) -> None:
    """Sets the method's memory mode and micro-batch. The batch of an optimiser step stays as it is."""
    import sklearn.metrics  # noqa: F401  # validation will load it, so its memory must count

    settings, model = method.settings, method.model
    device_memory.hold_under(limit, team.device)
    share = -(-settings.batch_size // team.size)
    wanted = min(settings.micro_batch or share, share)
    needs: dict[Memory, _Need] = {}
    # Low first, and normal only if it may fit, so that no trial needs much more than the run would.
    with suppress(InputError):  # this backbone has no low mode
        needs["low"] = _measure(method, "low", team, dtype)
    if not needs or (settings.memory == "normal" and needs["low"].most(limit) >= min(wanted, _WORTH_IT)):
        with suppress(torch.OutOfMemoryError):
            needs = {"normal": _measure(method, "normal", team, dtype), **needs}
    needs = team.from_first(needs)
    fits = {mode: min(wanted, need.most(limit)) for mode, need in needs.items()}

    has_batch_norm = any(isinstance(module, _BatchNorm) for module in model.modules())
    whole = has_batch_norm or settings.cuda_graph
    enough = {mode: wanted if whole else min(wanted, _WORTH_IT if mode != [*needs][-1] else 1) for mode in needs}
    mode = next((mode for mode in needs if fits[mode] >= enough[mode]), None)
    if mode is None:
        need, most = [*needs.values()][-1], max(fits.values())
        start = f"`--max-memory` is {in_words(limit)}, and"
        require(most >= 1, f"{start} one sample needs about {in_words(need.of(1))}; try a smaller backbone or image")
        why = (
            "BatchNorm would see only each part, so that is another method"
            if has_batch_norm
            else "`--cuda-graph` cannot"
        )
        raise InputError(
            f"{start} a batch of {wanted} needs about {in_words(need.of(wanted))}. It could be taken in parts, but "
            f"{why}. Up to {most} fit: choose `--batch-size {most * team.size}`, or `--micro-batch {most}`"
        )
    set_memory(model, mode)
    size = -(-wanted // -(-wanted // fits[mode]))  # the fewest passes, made even
    parts = f"each batch {size} at a time, with the gradients accumulated" if size < share else "whole batches"
    used = in_words(needs[mode].of(size))
    logger.info("To stay under %s: `--memory %s` and %s, in about %s", in_words(limit), mode, parts, used)
    method.settings = replace(settings, memory=mode, micro_batch=size if size < share else None)


def _measure(method: Method, mode: Memory, team: Team, dtype: torch.dtype) -> _Need:
    """Leaves the weights, BatchNorm's statistics and the random generators as they were."""
    model, device, canvas = method.model, team.device, method.config.preprocessing
    set_memory(model, mode)

    def trial(samples: int, training: bool) -> None:
        images = torch.zeros(method.streams * samples, *canvas.shape, device=device).permute(0, 3, 1, 2)
        eye = torch.zeros(len(images), dtype=torch.long, device=device)
        halved = torch.autocast(device.type, dtype, enabled=training and dtype != torch.float32)
        with torch.set_grad_enabled(training), halved:
            total = forward(model.train(training), images, eye).float().sum()
        if training:
            total.backward()

    few = 2 // method.streams  # BatchNorm needs two images
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), fusing_any_size():
            trial(few, True)  # leaves the gradients, as an earlier part of a batch does, and warms the libraries up
            held = device_memory.in_use(device)
            small, large = (device_memory.peak_of(partial(trial, n, True), device) for n in (few, few + 1))
            scoring = device_memory.peak_of(partial(trial, 1, False), device)
    finally:
        model.zero_grad()
        for buffer, value in buffers:
            buffer.copy_(value)

    trained = sum(tensor.nbytes for tensor in changing_state(model).values())
    copies = method.optimizer_states + (method.settings.ema > 0) + (team.size > 1)
    if device.type == "cpu":
        held, copies = held + _REPORT * method.settings.report, copies + _HOST_COPIES
    held += copies * trained
    loading = 3 * 4 * method.streams * canvas.height * canvas.width * 3  # float32 images: this batch, a copy, the next
    each = SLACK * max(large - small, 0) + loading
    fixed, scored = held + SLACK * small - few * (each - loading), SLACK * scoring + loading
    if method.settings.cuda_graph and device.type == "cuda":  # its pool stays, beside a shorter batch and validation
        fixed, each = 2 * fixed - held, each + max(each, scored)
    return _Need(fixed, each, scored, held)
