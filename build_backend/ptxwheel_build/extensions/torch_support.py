"""What an extension needs if its sources include torch's or pybind11's headers."""

from ptxwheel_build.config.extension_spec import ExtensionSpec
from ptxwheel_build.extensions.support import Support


def support_for(spec: ExtensionSpec, included: frozenset[str]) -> Support:
    return Support()
