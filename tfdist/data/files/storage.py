"""Local files through the operating system, and remote ones by their URLs."""

from __future__ import annotations

import io
import os
from typing import BinaryIO

import tensorflow as tf

from tfdist.data.files.remote import RemoteFile

LONG_REQUEST = 8 << 20  # For a remote file that is read from end to end.


def as_path(path: str | os.PathLike[str]) -> str:
    return os.path.expanduser(os.fsdecode(path))


def is_remote(path: str) -> bool:
    return "://" in path


def open_file(path: str, request: int = 1 << 20) -> BinaryIO:
    """Opens a file to read. A remote one is asked for at least `request` bytes at a time."""
    return io.BufferedReader(RemoteFile(path), request) if is_remote(path) else open(path, "rb")


def read_bytes(path: str) -> bytes:
    with tf.io.gfile.GFile(path, "rb") if is_remote(path) else open(path, "rb", 0) as file:
        return bytes(file.read())


def is_folder(path: str) -> bool:
    return bool(tf.io.gfile.isdir(path)) if is_remote(path) else os.path.isdir(path)


def exists(path: str) -> bool:
    return bool(tf.io.gfile.exists(path)) if is_remote(path) else os.path.exists(path)


def size_and_time(path: str) -> tuple[int, int]:
    if is_remote(path):
        remote = tf.io.gfile.stat(path)
        return remote.length, remote.mtime_nsec
    local = os.stat(path)
    return local.st_size, local.st_mtime_ns


def list_folder(path: str) -> tuple[list[str], list[str]]:
    """Returns the names of a folder's files, and of its subfolders."""
    files: list[str] = []
    folders: list[str] = []
    if not is_remote(path):
        with os.scandir(path or ".") as entries:
            for entry in entries:
                (folders if entry.is_dir() else files).append(entry.name)
        return files, folders
    for name in tf.io.gfile.listdir(path):
        # A bucket marks its folders, and to ask about each name would take a request.
        is_one = name.endswith("/") if path.startswith("gs://") else is_folder(f"{path}/{name}")
        (folders if is_one else files).append(name.rstrip("/"))
    return files, folders


def folder_path(directory: object) -> str:
    """Returns a checked path to write to, which holds even if the working directory changes."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise ValueError(f"directory={directory!r} is not valid. Pass a folder's path.")
    folder = as_path(directory)
    return folder if is_remote(folder) else os.path.abspath(folder)
