"""Checks that the installed Python, TensorFlow, Keras and NumPy fit together."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import shlex
import sys
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from tfdist.diagnostics.findings import Finding
from tfdist.machine import installation


def check_versions() -> Iterator[Finding]:
    """Lists the versions, and then each that does not fit, with the command that mends it."""
    versions = installation.versions()
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    builds = [name for name in installation.TENSORFLOW_BUILDS if name in versions]
    if len(builds) > 1:
        fix = f"{' and '.join(builds)} overwrite each other. Uninstall them, and install one."
        yield Finding("versions", "warning", listed, fix)
    else:
        yield Finding("versions", "ok", listed)

    python, newest = installation.python_version(), installation.NEWEST_PYTHON
    if not builds and python > newest:
        fix = f"Run `uv venv --seed --python {newest} env && env/bin/pip install .`"
        fix += " in tfdist's folder."
        yield Finding("Python", "failed", f"TensorFlow has no build for Python {python}", fix)
        return
    try:
        needed, with_hub = installation.requirements(), installation.requirements(["hub"])
    except importlib.metadata.PackageNotFoundError:  # A bare copy, as in a job's image.
        return
    ranges = {name: needed[name].specifier for name in ("keras", "numpy")}
    ranges[next(iter(builds), "tensorflow")] = needed["tensorflow"].specifier
    for name, allowed in ranges.items():
        if misfit := _misfit(name, versions.get(name), allowed, "tfdist"):
            yield Finding(name, "failed", *misfit)
    for name in ("keras-hub", "tokenizers") if "keras-hub" in versions else ():
        if misfit := _misfit(name, versions.get(name), with_hub[name].specifier, "the extra hub"):
            yield Finding(name, "warning", *misfit)


def _misfit(
    name: str, version: str | None, allowed: SpecifierSet, user: str
) -> tuple[str, str] | None:
    """Returns what is wrong with a package's version, and the fix. `user` needs that package."""
    if version and allowed.contains(version, prereleases=True):
        return None
    install = [sys.executable, "-m", "pip", "install"]
    if importlib.util.find_spec("pip") is None:  # uv makes environments without it.
        install = ["uv", "pip", "install", "--python", sys.executable]
    command = shlex.join([*install, f"{name}{allowed}"])
    return f"{version or 'none'} is installed, but {user} needs {allowed}", f"Run `{command}`."
