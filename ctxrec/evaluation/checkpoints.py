"""Checkpoints from which an interrupted sweep resumes."""

import os
from pathlib import Path
from typing import Protocol


class CheckpointStore(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...


class DirectoryStore:
    """One file per run. Keys cover the log and all settings, so evaluations may share one."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = Path(directory)
        self._directory.mkdir(parents=True, exist_ok=True)

    def get(self, key: str) -> bytes | None:
        path = self._directory / f"{key}.npz"
        return path.read_bytes() if path.exists() else None

    def put(self, key: str, value: bytes) -> None:
        temporary_path = self._directory / f"{key}.{os.getpid()}.partial"
        with temporary_path.open("wb") as file:
            file.write(value)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self._directory / f"{key}.npz")
