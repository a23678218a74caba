"""A stand-in for gcsfs, which asks a metadata server about the machine even when anonymous."""

import datetime
from pathlib import Path


class FakeStorage:
    """Serves gs://bucket from the folder `root`, with the fields that gcsfs gives an object."""

    def __init__(self):
        self.root = None
        self.sent = []
        self.failing = None  # The download of this file breaks off half way.
        self.extra_objects = []  # Names that no local file could have.

    def in_place_of(self, filesystem):
        return lambda protocol, **options: (
            self if protocol == "gs" else filesystem(protocol, **options)
        )

    def info(self, url):
        return self._entry(self._local(url))

    def ls(self, url, detail):
        return [self._entry(path) for path in self._local(url).iterdir()]

    def find(self, url, detail):
        entries = [self._entry(path) for path in self._local(url).rglob("*") if path.is_file()]
        entries += [entries[0] | {"name": name} for name in self.extra_objects]
        return {entry["name"]: entry for entry in entries}

    def get_file(self, url, target):
        source = self._local(url)
        data = source.read_bytes()
        if source.name == self.failing:
            Path(target).write_bytes(data[: len(data) // 2])
            raise ConnectionResetError("Connection reset by peer")
        Path(target).write_bytes(data)
        self.sent.append(url.removeprefix("gs://bucket/"))

    def _local(self, url):
        bucket, _, path = url.removeprefix("gs://").partition("/")
        if bucket == "private":
            raise OSError(f"Forbidden: b/{bucket}/o")
        if bucket != "bucket" or self.root is None or not (self.root / path).exists():
            raise FileNotFoundError(url)
        return self.root / path

    def _entry(self, path):
        status = path.stat()
        return {
            "name": f"bucket/{path.relative_to(self.root).as_posix()}",
            "type": "file" if path.is_file() else "directory",
            "size": status.st_size,
            "mtime": datetime.datetime.fromtimestamp(status.st_mtime, datetime.UTC),
        }
