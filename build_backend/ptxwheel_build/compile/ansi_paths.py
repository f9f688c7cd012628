"""Lets NVRTC open files whose paths are not ASCII, on Windows.

There it hands the bytes of a path to the system, which reads them in the ANSI code page and not as UTF-8.
That code page may lack the letters of the user's own name, and 8.3 names may be switched off. So NVRTC gets
only relative or ASCII folders, and whatever it could not open is copied into the snapshot.
"""

import os
import re
import shutil
import threading
from pathlib import Path


def main_file(source: str) -> tuple[bytes, bytes]:
    """The name and text under which NVRTC is handed a source. On Windows it loses a text of another name."""
    if os.name != "nt" or source.isascii():
        return os.fsencode(source), Path(source).read_bytes()
    # Internal symbols hold the name, with an underscore for each such byte.
    return re.sub(rb"[^ -~]", b"_", Path(source).name.encode()), f'#include "{source}"\n'.encode()


class AnsiPaths:
    """Serves one build, whose snapshot is the working folder. Other systems need no copies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._copies: dict[Path, Path] = {}
        self._true_names: dict[str, str] = {}
        self._is_prepared = os.name != "nt"

    def prepare(self) -> None:
        """Sources spell names in UTF-8, so each file also gets the name that Windows reads into them."""
        with self._lock:
            if self._is_prepared:
                return
            for path in sorted(path for path in Path().rglob("*") if not str(path).isascii()):
                try:
                    misread = Path(path.as_posix().encode().decode("mbcs"))
                except UnicodeDecodeError:
                    continue  # no name in a double-byte code page, so NVRTC will say that it cannot open it
                if path.is_dir():
                    misread.mkdir(exist_ok=True)
                elif misread != path:
                    shutil.copyfile(path, misread)
                self._true_names[misread.name] = path.name
            self._is_prepared = True

    def reachable(self, folder: Path) -> Path:
        """A folder of headers outside the snapshot, or a copy of it inside."""
        if os.name != "nt" or str(folder).isascii():
            return folder
        with self._lock:
            if folder not in self._copies:
                copy = Path(f".ptxwheel-headers-{len(self._copies)}")
                shutil.copytree(folder, copy, copy_function=shutil.copyfile)
                self._copies[folder] = copy
            return self._copies[folder]

    def restored(self, text: str) -> str:
        """NVRTC's log or preprocessed text, naming the originals and not the copies."""
        for misread in sorted(self._true_names, key=len, reverse=True):
            text = text.replace(misread, self._true_names[misread])
        for folder, copy in self._copies.copy().items():
            text = text.replace(f"{copy}/", f"{folder.as_posix()}/")
        return text
