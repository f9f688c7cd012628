"""The installed kernels on the CPU device."""

import re

from ptxwheel import load_kernel, load_ptx
from ptxwheel.cpu.modules import EntryPoint


def cpu_attention(monkeypatch, target="8.0", arch=None, multiprocessors=""):
    """`target`'s modules on a typical GPU of `arch`, which by default is the target's own."""
    monkeypatch.setenv("PTXWHEEL_TARGET", target)
    monkeypatch.setenv("PTXWHEEL_CPU_MULTIPROCESSORS", str(multiprocessors))
    return load_kernel("fattn", device="cpu", arch=arch or target)


def run_only_some_blocks(monkeypatch, attention, step):
    """Of each grid, run every `step`-th block along x. The whole grid must still be within the limits."""
    launch = EntryPoint.launch

    def module(name, /, **constants):
        text = attention.ptx(name, **constants)
        spread = re.sub(r"mov\.u32\s+(%r\d+), %n?ctaid\.x;", rf"\g<0> mul.lo.u32 \1, \1, {step};", text)
        return load_ptx(spread, device="cpu", arch=attention.arch)

    def launch_fewer(entry, parameters, grid, *rest):
        launch(entry, parameters, (-(-grid[0] // step), *grid[1:]), *rest)

    monkeypatch.setattr(attention, "module", module)
    monkeypatch.setattr(EntryPoint, "launch", launch_fewer)


def record_modules(monkeypatch, attention):
    """A set that gains the name and the constants of each module that is asked for from here on."""
    recorded, load = set(), attention.module

    def module(name, /, **constants):
        recorded.add((name, *attention.info(name).complete(constants).values()))
        return load(name, **constants)

    monkeypatch.setattr(attention, "module", module)
    return recorded
