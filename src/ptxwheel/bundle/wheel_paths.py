"""Where a wheel puts its bundles, and the registration file by which the loader finds them."""

import re

FOLDER = "_ptx"
"""The folder of an import package that holds its bundles."""
SUFFIX = ".ptxb"
REGISTRATION_SUFFIX = ".ptxwheel.json"


def normalize_name(distribution: str) -> str:
    """A distribution's name as wheel file names spell it."""
    return re.sub(r"[-_.]+", "_", distribution).lower()
