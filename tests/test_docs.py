"""The manual says what the code does."""

import doctest
import functools
import importlib
import inspect
import re
from xml.etree import ElementTree

import pytest

import tfdist
from tests.pages import DOCS, assert_shows
from tests.support import ROOT

REFERENCE = DOCS / "api.md"


def test_the_references_examples_give_what_they_show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testfile(str(REFERENCE), module_relative=False, encoding="utf-8")
    assert result.attempted and not result.failed


def public_names():
    names = [name for name in tfdist.__all__ if callable(getattr(tfdist, name))]
    for part in ("callbacks", "data", "testing"):
        names += [f"{part}.{name}" for name in getattr(tfdist, part).__all__]
    return names


def public_methods():
    methods = {name for name, _ in inspect.getmembers(tfdist.data.Pipeline, inspect.isfunction)}
    return sorted(name for name in methods - {"steps", "reader", "replace"} if name[0] != "_")


def test_the_reference_has_every_public_name():
    text = REFERENCE.read_text()
    assert set(re.findall(r"^::: tfdist\.(.*)", text, re.M)) >= set(public_names())
    members = re.search(r"::: tfdist.data.Pipeline.*?members: \[(.*?)\]", text, re.S)[1]
    assert set(re.findall(r"\w+", members)) >= set(public_methods())


def test_docstrings_describe_every_argument():
    names = {*public_names(), *(f"data.Pipeline.{name}" for name in public_methods())}
    names -= {"data.Pipeline", "data.Audit"}  # Users do not make these.
    wrong = []
    for name in sorted({*names, "callbacks.ProgressPlot.compare"}):
        function = functools.reduce(getattr, name.split("."), tfdist)
        section = inspect.getdoc(function).partition("Args:\n")[2].partition("\n\n")[0]
        described = set(re.findall(r"^    \**(\w+): ", section, re.M))
        arguments = inspect.signature(function).parameters.keys() - {"self"}
        wrong += [f"{name}({each})" for each in arguments ^ described]
    assert not wrong


def test_the_site_lists_every_page():
    listed = re.findall(r'"([\w/-]+\.md)"', (ROOT / "zensical.toml").read_text())
    assert {DOCS / each for each in listed} == set(DOCS.rglob("*.md"))


@pytest.fixture
def chart():
    pytest.importorskip("matplotlib")
    return importlib.import_module("benchmarks.chart")


def test_the_chart_shows_the_readmes_table(chart):
    """If it does not, run `make chart`."""
    peers, workloads = chart.read_table((ROOT / "README.md").read_text())
    texts = [each.text for each in ElementTree.parse(chart.CHART).iterfind(".//{*}text")]
    cells = [row[column] for column in range(len(peers)) for row in workloads.values()]
    wanted = [*workloads, *cells, *peers]
    assert texts[-len(wanted) :] == wanted


def test_the_chart_refuses_a_cell_that_is_not_one_figure(chart):
    with pytest.raises(ValueError, match="is not valid"):
        chart.ratio(f"0.9{chart.TIMES}, 0.7{chart.TIMES}")


def test_a_page_must_show_what_is_printed():
    printed = "Epoch 1/2\nloss 0.151 in /tmp/run\ndone"
    assert_shows("Epoch 1/2\n...\nloss 0.150 in .../run", printed)
    for wrong in ("Epoch 1/3", "loss 0.2 in ...", "done\nEpoch 1/2"):
        with pytest.raises(AssertionError):
            assert_shows(wrong, printed)


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")]), ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        other = page.parent / target if target else page
        assert other.exists(), target
        if anchor:
            titles = re.findall(r"^#+ \[?([^]\n]*)", other.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
