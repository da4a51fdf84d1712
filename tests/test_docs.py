"""The manual says what the code does."""

import doctest
import functools
import inspect
import re

import pytest

import tfdist
from tests.support import ROOT

REFERENCE = ROOT / "docs" / "api.md"


def test_the_references_examples_give_what_they_show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testfile(str(REFERENCE), module_relative=False, encoding="utf-8")
    assert result.attempted and not result.failed


def test_the_reference_has_every_public_name_with_its_signature():
    text = REFERENCE.read_text()
    listed = dict(re.findall(r"^- `([\w.]+)(\(.*\))`", text, re.M))
    public = {name for name in tfdist.__all__ if callable(getattr(tfdist, name))}
    for part in ("callbacks", "data", "testing"):
        public |= {f"{part}.{name}" for name in getattr(tfdist, part).__all__}
    methods = {name for name, _ in inspect.getmembers(tfdist.data.Pipeline, inspect.isfunction)}
    public |= {
        f"Pipeline.{name}" for name in methods - {"steps", "reader", "replace"} if name[0] != "_"
    }
    assert public - listed.keys() == {"data.Pipeline", "data.Audit"}  # Users do not make these.

    for name, shown in listed.items():
        path = name.replace("Pipeline.", "data.Pipeline.").split(".")
        parameters = inspect.signature(functools.reduce(getattr, path, tfdist)).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
        assert shown.replace('"', "'") == str(inspect.Signature(bare)), name


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        other = page.parent / target if target else page
        assert other.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", other.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
