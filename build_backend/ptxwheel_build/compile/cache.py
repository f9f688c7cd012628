"""The build cache stores each tool's output under a digest of its inputs."""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path

from ptxwheel.bundle.atomic import write_atomically

MAX_BYTES = 512 << 20
_SUFFIX = ".ptxwheel-build"
_DIGEST_BYTES = 32


class BuildCache:
    """A damaged entry counts as a miss. If the folder cannot be written, the build is only slower."""

    def __init__(self, folder: Path | None) -> None:
        if folder is None:
            import platformdirs

            folder = Path(platformdirs.user_cache_dir("ptxwheel-build", appauthor=False))
        self.folder = folder
        self.write_error: OSError | None = None
        self._has_grown = False

    def get(
        self, inputs: object, make: Callable[[], bytes], is_current: Callable[[bytes], bool] | None = None
    ) -> bytes:
        """What `make` returns. It may depend only on the JSON value `inputs` and what `is_current` sees."""
        key = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
        path = self.folder / f"{key}{_SUFFIX}"
        with contextlib.suppress(OSError):
            entry = path.read_bytes()
            if entry[:_DIGEST_BYTES] == _checksum(key, entry[_DIGEST_BYTES:]):
                with contextlib.suppress(OSError):
                    os.utime(path)
                value = zlib.decompress(entry[_DIGEST_BYTES:])
                if is_current is None or is_current(value):
                    return value
        value = make()
        packed = zlib.compress(value, 1)
        try:
            self._publish(path, _checksum(key, packed) + packed)
        except OSError as error:
            # Windows refuses to replace a file that is being read, as when two builds made the same entry.
            if not (os.name == "nt" and os.path.isfile(path)):
                self.write_error = error
        return value

    def trim(self, limit: int = MAX_BYTES) -> None:
        """Remove the least recently used entries until the rest fit."""
        if not self._has_grown:
            return
        entries = []
        for path in self.folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            kept += size
            if kept > limit:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _publish(self, path: Path, entry: bytes) -> None:
        if not self.folder.is_absolute():
            raise OSError("there is no home folder")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # With our suffix, so that `trim` also removes what a killed build left.
        write_atomically(path, entry, mode=0o600, temporary=path.with_stem(f"partial-{os.urandom(8).hex()}"))
        self._has_grown = True


def _checksum(key: str, packed: bytes) -> bytes:
    return hashlib.sha256(key.encode() + packed).digest()
