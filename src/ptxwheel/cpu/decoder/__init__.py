"""PTX text to the image that the core runs. This side knows the syntax; the core knows the instructions."""

from ptxwheel.cpu.decoder.image import Image, encode
from ptxwheel.cpu.decoder.parser import parse

__all__ = ["Image", "decode"]


def decode(ptx: str) -> bytes:
    """Raises AssemblyError for what is not PTX, and UnsupportedError for PTX that the device lacks."""
    return encode(parse(ptx))
