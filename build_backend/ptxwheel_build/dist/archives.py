"""What wheels and sdists have in common: members that do not show who built them or when."""

from pathlib import Path
from typing import NamedTuple

from ptxwheel import environment
from ptxwheel.bundle.atomic import write_atomically

_ZIP_EPOCH = 315532800  # 1980, before which a zip has no dates


class Member(NamedTuple):
    data: bytes
    executable: bool = False

    @property
    def mode(self) -> int:
        return 0o755 if self.executable else 0o644


def with_lf(member: Member) -> Member:
    """setuptools writes its metadata with the line ends of the building system."""
    return member._replace(data=member.data.replace(b"\r\n", b"\n"))


def timestamp() -> int:
    return max(environment.SOURCE_DATE_EPOCH.read() or 0, _ZIP_EPOCH)


def publish(path: Path, data: bytes) -> None:
    """Create the folder if needed, and write the file atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)
