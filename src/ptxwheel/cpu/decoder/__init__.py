"""Parsed PTX to the image that the core runs. This side resolves names; the core knows the instructions."""

from ptxwheel.cpu.decoder.image import Image, encode

__all__ = ["Image", "decode"]


def decode(ptx: str) -> bytes:
    """Raises AssemblyError for what is not PTX, and UnsupportedError for PTX that the device lacks."""
    from ptxwheel.cpu.decoder.translation import translate  # an image from the cache needs no parser

    return encode(translate(ptx))
