"""`load_ptx`: PTX that no wheel shipped, through the same assemblers and cache."""

import collections
import hashlib
from collections.abc import Mapping

from ptxwheel.bundle import FunctionInfo, ModuleInfo
from ptxwheel.devices.opening import USUAL_CPU_ARCH, open_device
from ptxwheel.devices.programs import ModuleSource
from ptxwheel.errors import ArgumentError, ArgumentTypeError, AssemblyError, TargetError
from ptxwheel.launch.module import Module
from ptxwheel.loader import forks
from ptxwheel.loader.modules import open_module
from ptxwheel.ptx.module import PtxModule
from ptxwheel.ptx.register_trades import trades_registers
from ptxwheel.ptx.signatures import signatures
from ptxwheel.ptx.symbols import plain_name
from ptxwheel.ptx.tokens import PtxSyntaxError
from ptxwheel.targets import Target, parse_target


class _Text:
    """What a load needs of a bundle."""

    kernel = package = distribution = "load_ptx"
    release = "any"

    def __init__(self, text: str) -> None:
        self._text = text

    def ptx(self, target: Target, name: str, constants: Mapping[str, object] | None = None) -> str:
        return self._text


def load_ptx(text: str | bytes, device: object = None, arch: object = None) -> Module:
    """Load a module from any compiler's PTX. `device` and `arch` are as for `load_kernel`.

    Unless it is told otherwise, the CPU device acts as 8.0, or as the PTX's target if that needs more.
    """
    if isinstance(text, bytes | bytearray):
        text = text.decode(errors="replace")
    if not isinstance(text, str):
        raise ArgumentTypeError(f"load_ptx takes the text of PTX, not {type(text).__name__}: read the file.")
    text = text.rstrip("\0\x1a").removeprefix("\ufeff")
    try:
        module = PtxModule(text)
        version, target_directive = module.header()
        whole_program = trades_registers(module)
    except PtxSyntaxError as error:
        if ".target" in text:
            raise AssemblyError(f"PTX line {error.line}: {error}. Check the text with ptxas.") from None
        raise ArgumentError(
            f"PTX begins with .version and .target, and this text begins with {text.lstrip()[:30]!r}. "
            "Pass the text itself, not a path or CUDA source."
        ) from None
    target = parse_target(target_directive.arguments[0])
    usual = USUAL_CPU_ARCH if target.runs_on(USUAL_CPU_ARCH) else target
    opened = open_device(device, arch, call="load_ptx(text, {})", usual_arch=usual)
    if not target.runs_on(opened.arch):
        remedy = (
            f'Pass arch="{target}"' if "arch" in opened.arguments() else f"Compile it for {opened.arch.sm}"
        )
        raise TargetError(f"PTX for {target.sm} does not run on compute capability {opened.arch}. {remedy}.")
    functions = _functions(module)
    info = ModuleInfo(
        name=next(iter(functions), "module"),
        digest=hashlib.sha256(text.encode(errors="replace")).hexdigest(),
        ptx_version=version,
        whole_program=whole_program,
        functions=functions,
        ptx_bytes=len(text),
    )
    with forks.postponed():
        return open_module(ModuleSource(_Text(text), target, info, {}), opened)


def _functions(module: PtxModule) -> dict[str, FunctionInfo]:
    """Each kernel by its name in the source, or by its symbol where several share that name."""
    parameters = signatures(module)
    names = {symbol: plain_name(symbol) for symbol in parameters}
    uses = collections.Counter(names.values())
    return {
        name if uses[name] == 1 else symbol: FunctionInfo(symbol, parameters[symbol])
        for symbol, name in names.items()
    }
