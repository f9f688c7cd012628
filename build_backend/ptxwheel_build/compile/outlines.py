"""Keeps the outline of each body in the build cache, since finding its dead code takes a while."""

import json

from ptxwheel.bundle import packing
from ptxwheel.bundle.outline import Outline, outline_of
from ptxwheel.bundle.reader import FORMAT
from ptxwheel.ptx.cuts import ANALYSIS, Choices
from ptxwheel_build.compile.cache import BuildCache


def cached_outline(cache: BuildCache, body: str, choices: Choices) -> Outline:
    inputs = [Outline._fields, FORMAT, ANALYSIS, packing.digest(body), choices]
    return Outline(*json.loads(cache.get(inputs, lambda: json.dumps(outline_of(body, choices)).encode())))
