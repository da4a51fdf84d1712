"""Reads the manual's examples, and compares what they print with what their page shows."""

import re

import pytest

from tests.support import ROOT

DOCS = ROOT / "docs"
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
# Keras's times for an epoch, and how far the checkpoint's writer had come before a crash.
_TIMING = re.compile(r"\d+s - \d+\w+/step|epoch \d+, step \d+")


def blocks(text):
    """Returns each fenced block as its language and its content."""
    return re.findall(r"^```(\w+)\n(.*?)^```$", text, re.S | re.M)


def assert_shows(shown, printed):
    """Each line of `shown` must be among those of `printed`, in order.

    "..." stands for anything. Whole numbers must be equal, but other numbers only close, since
    processors round differently. What depends on timing does not count.
    """
    remaining = iter(_TIMING.sub("", printed).splitlines())
    for line in _TIMING.sub("", shown).splitlines():
        if line.strip() not in ("", "..."):
            assert any(_agree(line, each) for each in remaining), f"No {line!r} in:\n{printed}"


def _agree(shown, printed):
    parts = (map(re.escape, _NUMBER.split(part)) for part in shown.strip().split("..."))
    pattern = ".*".join(f"({_NUMBER.pattern})".join(each) for each in parts)
    found = re.fullmatch(pattern, printed.strip())
    return found and all(
        float(actual) == pytest.approx(float(wanted), rel=0.05)
        if "." in wanted
        else actual == wanted
        for wanted, actual in zip(_NUMBER.findall(shown), found.groups(), strict=True)
    )
