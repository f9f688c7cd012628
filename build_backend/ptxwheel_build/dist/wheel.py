"""A wheel from setuptools, held in memory to be added to and written again reproducibly."""

import base64
import csv
import email
import hashlib
import io
import re
import stat
import time
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from ptxwheel.bundle.wheel_paths import normalize_name
from ptxwheel_build.config.project import Project
from ptxwheel_build.console import warn
from ptxwheel_build.dist.archives import Member, timestamp, with_lf
from ptxwheel_build.errors import BuildError

_WRITTEN_BY_SETUPTOOLS = ("METADATA", "WHEEL", "entry_points.txt", "top_level.txt", "namespace_packages.txt")


class Wheel:
    def __init__(self, path: Path) -> None:
        self.filename = path.name
        with zipfile.ZipFile(path) as archive:
            self.members = {
                info.filename: Member(archive.read(info), bool(info.external_attr >> 16 & stat.S_IXUSR))
                for info in archive.infolist()
                if not info.is_dir()
            }
        (self._dist_info,) = (n[:-6] for n in self.members if re.fullmatch(r"[^/]+\.dist-info/WHEEL", n))
        metadata = email.message_from_bytes(self.members[f"{self._dist_info}/METADATA"].data)
        self.distribution: str = metadata["Name"]
        self.version: str = metadata["Version"]
        self.requirements: list[str] = metadata.get_all("Requires-Dist", [])

    def add(self, files: Mapping[str, bytes]) -> None:
        self.members.update({name: Member(data) for name, data in files.items()})

    def restrict_to(self, platform: str) -> None:
        """For a wheel with extensions, which every Python can load."""
        if platform == "any":
            return
        start, *usual = self.filename.removesuffix(".whl").rsplit("-", 3)
        if usual[-1] != "any":
            raise BuildError(
                "setuptools also built machine code, for one Python. Remove `ext_modules` from setup.py, or "
                "delete that file: [[tool.ptxwheel.extension]] takes its place."
            )
        self.filename = f"{start}-py3-none-{platform}.whl"
        about = self.members[f"{self._dist_info}/WHEEL"].data.replace(b"Purelib: true", b"Purelib: false")
        tagged = re.sub(rb"(Tag: .*\n)+", f"Tag: py3-none-{platform}\n".encode(), about)
        self.add({f"{self._dist_info}/WHEEL": tagged})

    def to_bytes(self) -> bytes:
        members = dict(self.members)
        about, record = f"{self._dist_info}/WHEEL", f"{self._dist_info}/RECORD"
        for name, member in self.members.items():
            if name in (f"{self._dist_info}/{each}" for each in _WRITTEN_BY_SETUPTOOLS):
                members[name] = with_lf(member)
            elif name.startswith(self._dist_info.removesuffix("dist-info") + "data/scripts/"):
                members[name] = member._replace(executable=True)  # Windows has no such bit
        # Otherwise each release of setuptools would change the bytes.
        members[about] = Member(
            re.sub(rb"(?m)^Generator: .*", b"Generator: ptxwheel_build", members[about].data)
        )
        members.pop(record, None)
        names = sorted(members, key=lambda name: (name.startswith(f"{self._dist_info}/"), name))
        rows = io.StringIO()
        csv.writer(rows, lineterminator="\n").writerows(
            [
                *((name, _hash(members[name].data), len(members[name].data)) for name in names),
                (record, "", ""),
            ]
        )
        members[record] = Member(rows.getvalue().encode())

        output = io.BytesIO()
        date = time.gmtime(timestamp())[:6]
        with zipfile.ZipFile(output, "w") as archive:
            for name in [*names, record]:
                info = zipfile.ZipInfo(name, date)
                info.create_system = 3  # Unix, wherever it is built
                info.external_attr = (stat.S_IFREG | members[name].mode) << 16
                archive.writestr(info, members[name].data, zipfile.ZIP_DEFLATED, 9)
        return output.getvalue()


def warn_unless_runtime_is_required(distribution: str, requirements: Iterable[str]) -> None:
    names = [re.split(r"[^\w.-]", item)[0] for item in requirements if "extra ==" not in item]
    if "ptxwheel" not in map(normalize_name, [distribution, *names]):
        warn(
            f"{distribution} does not depend on ptxwheel, which loads its kernels. "
            'Add "ptxwheel" to `dependencies` in pyproject.toml.'
        )


def check_size(project: Project, size: int) -> None:
    if project.max_size is not None and size > project.max_size:
        raise BuildError(
            f"The wheel takes {size:,} bytes, past the max-size of {project.max_size:,}. Ship fewer "
            "targets, turn variants into constants, or raise max-size in [tool.ptxwheel] of pyproject.toml."
        )


def _hash(data: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
