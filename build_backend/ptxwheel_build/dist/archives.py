"""What wheels and sdists have in common: members that do not show who built them or when."""

import os
from pathlib import Path
from typing import NamedTuple

from ptxwheel.bundle.atomic import write_atomically
from ptxwheel_build.errors import BuildError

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
    text = os.environ.get("SOURCE_DATE_EPOCH", "").strip() or "0"
    if not text.isdecimal() or len(text) > 20 or int(text) >= 2**32:
        raise BuildError(f"SOURCE_DATE_EPOCH={text} is not a time. Give seconds since 1970, or unset it.")
    return max(int(text), _ZIP_EPOCH)


def publish(path: Path, data: bytes) -> None:
    """Create the folder if needed, and write the file atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)
