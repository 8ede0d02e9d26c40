import copy
from dataclasses import replace

import pytest
import torch

from fundusfast.data.loader import Loader
from fundusfast.data.synthetic import draw_diseases
from fundusfast.training.cdcl import CdCLMethod
from fundusfast.training.loop import Trainer
from fundusfast.training.settings import CdCLSettings
from fundusfast.training.team import Team
from fundusfast.training.weights import MovingAverage


@pytest.fixture
def method(tmp_path):
    options = {"backbone": "test_efficientnet", "pretrained": False, "image_size": (32, 32), "patience": 2}
    manifest, source = (draw_diseases(tmp_path / str(wide), 10, wide) for wide in (True, False))
    return CdCLMethod(CdCLSettings(manifest=manifest, source=source, out=tmp_path, labels=("DR", "AMD"), **options))


def trainer_of(method, ema):
    cpu = torch.device("cpu")
    return Trainer(method, Loader(method.config.preprocessing, cpu), Team(cpu), torch.float32, ema)


@pytest.mark.parametrize("ema", [0, 0.9])
def test_stops_when_patience_ends_and_keeps_the_best_epoch(method, ema):
    qualities, states = iter([0.1, 0.5, 0.4, 0.5, 0.9]), []

    def quality(_):
        states.append({name: t.clone() for name, t in method.model.state_dict().items()})
        return next(qualities)

    method.quality = quality
    trainer_of(method, ema).fit()
    assert len(states) == 4
    torch.testing.assert_close(method.model.state_dict(), states[1], rtol=0, atol=0)


@pytest.mark.parametrize("ema", [0, 0.9])
def test_refit_is_a_fresh_run_on_train_and_val_for_the_epochs_kept(method, ema):
    method.settings = replace(method.settings, refit=True)
    method.model.eval().train = lambda _=True: None  # no dropout, so that two runs can be equal
    method.batches = lambda _, own=method.batches: own(0)
    start, whole, qualities = copy.deepcopy(method.model.state_dict()), method.manifest, iter([1, 2, 0, 0] * 2)
    method.quality = lambda _: next(qualities)
    trainer = trainer_of(method, ema)
    trainer.fit()
    trainer.refit()
    assert [(row["stage"], row["epoch"]) for row in trainer.progress.history[4:]] == [
        ("refit train", 1),
        ("refit train", 2),
    ]
    assert method.manifest is whole
    refitted = copy.deepcopy(method.model.state_dict())

    method.model.load_state_dict(start)
    method.manifest = whole.with_column(
        "split", whole.rows["split"].map({"val": "train", "test": "val"}).fillna("train")
    )
    trainer_of(method, ema).fit()
    torch.testing.assert_close(refitted, method.model.state_dict(), rtol=0, atol=0)


def test_an_epoch_shows_each_target_image_once_with_its_own_labels(method):
    batches = method.batches(3)
    for stream, domain in enumerate((method.manifest.split("train"), method.cohort.source)):
        labels = dict(zip(domain.files, domain.labels.to_numpy().tolist(), strict=True))
        for batch in batches:
            assert [labels[file] for file in batch.streams[stream].files] == batch.labels[stream].tolist()
    shown = [file for batch in batches for file in batch.streams[0].files]
    assert sorted(shown) == sorted(method.manifest.split("train").files)
    assert shown != [file for batch in method.batches(4) for file in batch.streams[0].files]


def test_cdcl_loss_is_twice_the_targets_plus_the_mixups(method):
    images = list(torch.randn(2, 3, 3, 32, 32))
    labels = [torch.ones(3, 2), torch.zeros(3, 2)]
    labels[0][0, 0] = torch.nan
    target, mixed = (method.model.eval()(x).flatten()[1:].sigmoid() for x in images)
    expected = -2 * target.log().mean() - (0.7 * mixed.log() + 0.3 * (1 - mixed).log()).mean()
    stage = next(method.stages(None))
    counts = torch.tensor(stage.counts([part.numpy() for part in labels]))
    torch.testing.assert_close(stage.loss(images, labels, counts), expected)


def test_moving_average_starts_by_weighing_each_step_as_its_number():
    model = torch.nn.BatchNorm1d(1)  # its weight starts at 1
    average = MovingAverage(model, 0.999)
    for value in (4.0, 7.0):
        model.weight.data.fill_(value)
        average.update()
    with average.applied():
        assert model.weight.item() == pytest.approx((1 * 1 + 2 * 4 + 3 * 7) / 6)


def test_moving_average_is_lent_to_the_model_and_taken_back():
    model = torch.nn.BatchNorm1d(1)
    average = MovingAverage(model, 0.5)
    for value in [1.0] * 20 + [3.0]:
        model.weight.data.fill_(value)
        average.update()
    with average.applied():
        assert model.weight.item() == 2
    assert model.weight.item() == 3
