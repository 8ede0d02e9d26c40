"""The manual's examples run, its links lead somewhere, and its chart is that of the results file."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import timm
import torch
import typer

from benchmarks.chart import source_of
from fundusfast.cli.main import app
from fundusfast.data.synthetic import draw_both_eyes, draw_diseases
from tests.commands import read, run
from tests.helpers import small_cnn, small_vit

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = {
    "oucovit": "--backbone test_vit --no-pretrained --image-size 32 --warmup-epochs 4 --lr 5e-3 --epochs 1 --no-report",
    "cdcl": "--backbone test_efficientnet --no-pretrained --image-size 32 --epochs 1 --no-report",
}
FEWER = {"oucovit": "--folds 1 --methods oucovit-r8", "cdcl": "--seeds 0 --methods cdcl"}


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [code for kind, code in found if kind == language]


def commands(page):
    lines = "".join(blocks(page, "")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fundusfast ")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Those that the examples name."""
    folder = tmp_path_factory.mktemp("manual")
    tables = {"eyes": draw_both_eyes(folder / "eyes", 80)}
    tables |= {name: draw_diseases(folder / name, 15, name == "wide") for name in ("wide", "ordinary")}
    tables |= dict.fromkeys(["other-clinic", "visits"], draw_both_eyes(folder / "other", 5, seed=1))
    for name, path in tables.items():
        table = read(path).assign(image=lambda table, path=path: f"{path.parent.name}/" + table["image"])
        table.assign(RVO=table.index % 2).to_csv(folder / f"{name}.csv", index=False)
    shutil.copytree(folder / "other/images", folder / "new-images")
    for name, eye in (("os", "left"), ("od", "right")):
        shutil.copy(folder / f"new-images/0000_{eye}.jpg", folder / f"{name}.jpg")
    return folder


def test_the_examples_run(files, monkeypatch):
    """Page after page in one folder, with few epochs and small random networks in place of the pretrained ones."""
    monkeypatch.chdir(files)
    pages = [ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in ("training", "studies", "deployment", "data"))]
    ours = [tuple(c) for page in pages for c in commands(page) if not re.search("odir/|--images", " ".join(c))]
    assert len(ours) > 15
    for command in dict.fromkeys(ours):
        Path("predictions.csv").unlink(missing_ok=True)
        extra = {"train": [SHORT], "study": [SHORT, FEWER]}.get(command[0], [])
        if command != ("doctor",):  # which has a test of its own
            assert run(*command, *" ".join(options[command[1]] for options in extra).split()) == 0, command

    cnn, create, names = small_cnn(), timm.create_model, {}

    def small(name, **options):
        if name.startswith("test_"):
            return create(name, **options)
        return small_vit(img_size=224, patch_size=56) if "vit" in name else cnn

    monkeypatch.setattr(timm, "create_model", small)
    for page in (*pages, *(page for page in PAGES if page not in pages)):
        for example in blocks(page, "python"):
            exec(example, names)
    assert torch.isfinite(names["loss"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_the_options_that_a_page_gives(page):
    """Also those that need public data, which the tests lack."""
    inline = [shlex.split(text) for text in re.findall(r"`fundusfast ([^`]+)`", page.read_text())]
    for words in commands(page) + inline:
        command = typer.main.get_command(app)
        while words and not words[0].startswith("--") and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= {*known, "--help"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        text = "" if target.is_dir() else target.read_text()
        titles = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"#+ (.*)", text)]
        assert not anchor or anchor in titles, (name, anchor)


def test_the_chart_is_of_the_present_results():
    assert source_of(ROOT / "benchmarks/results/amd-epyc-interfaces.json") in (ROOT / "docs/speed.svg").read_text()
