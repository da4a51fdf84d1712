"""Which of the user's files go into an image. None that holds a credential does."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

MARKER = ".tfdist-vertex"  # Of a folder that `prepare` wrote.
MOST_FILES, MOST_BYTES = 10_000, 200 << 20

_SECRET_NAMES = re.compile(
    r"\.(env|netrc|pypirc|npmrc|boto|git-credentials)(\..*)?|.*\.(env|key|p12|pfx)|credentials",
    re.IGNORECASE,
)
_SECRETS = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY|\"(private_key|refresh_token|client_secret)\"\s*:\s*\"[^\"]"
    rb"|\b(AKIA[0-9A-Z]{16}|AIza[\w-]{35}|ya29\.[\w-]{20}|hf_[a-zA-Z]{34}|gh[pousr]_\w{36})"
    rb"|\b(github_pat_\w{20}|glpat-[\w-]{20}|xox[bpa]-\d{8}|sk-[\w-]{32})"
    rb"|\bhttps?://[\w.%+~=-]+(:[\w.%+~=!*-]+|(?<=[\w-]{20}))@"
)


def collect(root: Path, code: Path, included: Sequence[Path]) -> dict[Path, bytes]:
    """The Python files under `code` and all that `included` names, by their paths from `root`."""
    wanted = [path for path in _files(code) if path.suffix == ".py"]
    for path in map(Path, map(os.path.abspath, included)):
        if not path.exists() or not path.is_relative_to(root):
            raise ValueError(f"--include={path} is not a file or folder inside {root}.")
        wanted += _files(path)
    if len(wanted) > MOST_FILES or sum(path.stat().st_size for path in wanted) > MOST_BYTES:
        raise ValueError(
            f"The image would get over {MOST_FILES:,} files or {MOST_BYTES >> 20} MiB from {root}. "
            "Give the script a folder of its own, and keep data in a bucket."
        )
    return {path.relative_to(root): without_secrets(path) for path in wanted}


def without_secrets(path: Path) -> bytes:
    content = path.read_bytes()
    if _SECRET_NAMES.fullmatch(path.name) or has_secret(content):
        raise ValueError(
            f"{path} seems to hold a credential, which must not go into an image. Take that out: "
            "a job reaches Google's services through its --service-account."
        )
    return content


def has_secret(content: bytes) -> bool:
    return bool(_SECRETS.search(content))


def _files(start: Path) -> Iterator[Path]:
    if start.is_file():
        yield start
    for name, folders, files in os.walk(start):
        folder = Path(name)
        folders[:] = [each for each in sorted(folders) if _is_the_users(folder / each)]
        paths = (folder / each for each in sorted(files) if not each.startswith("."))
        yield from filter(Path.is_file, paths)


def _is_the_users(folder: Path) -> bool:
    made = any((folder / sign).exists() for sign in (MARKER, "pyvenv.cfg", "conda-meta"))
    return not (made or folder.name.startswith(".") or folder.name == "__pycache__")
