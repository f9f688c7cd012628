"""`load_kernel`, and the `Kernel` that it returns."""

import functools
import importlib
import operator
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, cast

from ptxwheel import environment
from ptxwheel.bundle import Bundle, ModuleInfo
from ptxwheel.devices import ComputeDevice, Device, DeviceId
from ptxwheel.devices.interface import Scope
from ptxwheel.devices.opening import device_at, open_device
from ptxwheel.devices.programs import ModuleSource
from ptxwheel.errors import ArgumentError, ArgumentTypeError, BundleError
from ptxwheel.launch.module import Module
from ptxwheel.loader import forks
from ptxwheel.loader.discovery import find_bundle
from ptxwheel.loader.modules import LargeModule, open_module
from ptxwheel.loader.warming import Warming, usable_cores
from ptxwheel.targets import Target

Request = tuple[str, Mapping[str, int]]
"""A module's name and its JIT-time constants."""


class Kernel:
    """A kernel's modules for one GPU or architecture. Each is assembled when first asked for.

    A kernel's interface class derives from this one. If it needs state of its own, it defines
    `__init__(self, *args, **kwargs)` and passes them on.
    """

    def __init__(
        self, bundle: Bundle, arch: Target, device: Any = None, forced_target: Target | None = None
    ) -> None:
        self.bundle = bundle
        self.arch = arch
        self.device = device
        self._forced_target = forced_target
        self._loaded: dict[object, Module] = {}
        self._loading: dict[object, threading.Lock] = {}
        self._by_device: dict[DeviceId | None, Any] = {device: self}
        self._device = device_at(device, arch)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}, target {self.target}, for {self._device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the kernel anew, for the same GPU or architecture."""
        keywords: dict[str, Any] = {"package": self.bundle.package, **self._device.arguments()}
        return functools.partial(load_kernel, **keywords), (self.name,)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # as with a Python function, copies of a model share it

    @functools.cached_property
    def name(self) -> str:
        return self.bundle.kernel

    @functools.cached_property
    def target(self) -> str:
        """The matrix entry whose PTX is used, such as "9.0a"."""
        return str(self._target)

    @functools.cached_property
    def modules(self) -> tuple[str, ...]:
        """The names of the target's modules."""
        return tuple(self.bundle.modules(self._target))

    @functools.cached_property
    def addons(self) -> Mapping[str, Target]:
        """Further modules for this GPU, each with its own target. They may need a newer driver."""
        targets = [t for t in self.bundle.addon_targets if t.runs_on(self._target) and t.runs_on(self.arch)]
        return {name: t for t in targets for name in self.bundle.modules(t) if name not in self.modules}

    @functools.cached_property
    def properties(self) -> Device:
        """The GPU's limits; with `arch=`, those of a typical GPU of that architecture."""
        return self._device.properties

    @functools.cached_property
    def compute_device(self) -> ComputeDevice:
        """The device that the kernel runs on, for an interface class that needs memory or tensor maps."""
        return self._device.at()

    @functools.cached_property
    def _target(self) -> Target:
        return self.bundle.choose_target(self.arch, self._forced_target)

    def info(self, module: str) -> ModuleInfo:
        """What the build recorded about a module. Nothing is unpacked or assembled."""
        if not isinstance(module, str):
            raise ArgumentTypeError(f"A module's name is a str, not {module!r}.")
        return self.bundle.info(self.addons.get(module, self._target), module)

    def ptx(self, name: str, /, **constants: int) -> str:
        """A module's PTX as an assembler gets it, without the code that its constants switch off."""
        return self._source(name, constants).text()

    def module(self, name: str, /, **constants: int) -> Module:
        """Load one module: from memory, else from the cache, else by assembling it.

        A large module that is not cached assembles each kernel when `function` first asks for it.
        """
        key = (name, *self.info(name).complete(constants).values())
        if key not in self._loaded:
            with forks.postponed(), self._loading.setdefault(key, threading.Lock()):
                if key not in self._loaded:
                    self._loaded[key] = open_module(self._source(name, constants), self._device)
        return self._loaded[key]

    def is_cached(self, name: str, /, **constants: int) -> bool:
        """Whether another process would find the module in the cache."""
        return self._device.is_cached(self._source(name, constants))

    def _source(self, name: str, constants: Mapping[str, int]) -> ModuleSource:
        info = self.info(name)
        return ModuleSource(self.bundle, self.addons.get(name, self._target), info, constants)

    @functools.cached_property
    def scope_for(self) -> Callable[..., Scope]:
        """`scope_for(array, name, stream=None)` begins a call on arrays that suit this kernel's device."""
        return self._device.scope

    def on(self, device: object) -> Self:
        """The same kernel for another GPU, with that GPU's own target."""
        if device == self.device and type(device) is type(self.device):
            return self
        if device is None:
            raise ArgumentTypeError(
                'device must be a GPU\'s index, a name like "cuda:1", or "cpu", not None.'
            )
        kernel: Self | None = self._by_device.get(device) if type(device) is int else None
        if kernel is None:
            other = open_device(device, call=f"load_kernel({self.name!r}, {{}})")
            if other.place not in self._by_device:
                self.bundle.choose_target(other.arch, self._forced_target)
                sibling = type(self)(self.bundle, other.arch, other.place, self._forced_target)
                sibling._by_device = self._by_device
                self._by_device.setdefault(other.place, sibling)
            kernel = cast(Self, self._by_device[other.place])
        return kernel

    def modules_for(self, *module_names: str, **options: Any) -> Iterable[Request]:
        """What `warm` loads: the named modules, or all, each with those of the constants that it declares.

        An interface class overrides this to take options in its users' terms.
        """
        infos = [self.info(name) for name in module_names or self.modules]
        known = sorted({constant for info in infos for constant in info.constants})
        if unknown := [option for option in options if option not in known]:
            raise ArgumentError(
                f"No chosen module of kernel {self.name!r} has a constant {unknown[0]!r}. "
                f"Their constants: {', '.join(known) or 'none'}."
            )
        return [
            (info.name, {name: value for name, value in options.items() if name in info.constants})
            for info in infos
        ]

    def assemble(
        self, requests: Iterable[Request], background: bool = False, *, expected: Iterable[Request] = ()
    ) -> Warming:
        """Load modules in parallel. A wrong name or constant raises at once, even in the background.

        `expected` are modules that the next calls will probably need. If the caller has to wait for an
        assembler anyway, they are assembled meanwhile on spare cores. They are not waited for.
        """
        wanted = self._by_key(requests)
        missing = [request for key, request in wanted.items() if key not in self._loaded]
        may_run_ahead = (
            expected and missing and self._device.compiles_in_parallel and len(missing) < usable_cores()
        )
        if may_run_ahead and not all(self.is_cached(name, **constants) for name, constants in missing):
            later = [request for key, request in self._by_key(expected).items() if key not in wanted]
            self.assemble(later, background=True)
        loads = [functools.partial(self._whole_module, *request) for request in wanted.values()]
        in_memory = enumerate(map(self._loaded.get, wanted))
        ready = {index: each for index, each in in_memory if each and not isinstance(each, LargeModule)}
        return Warming(loads, ready, background=background)

    def _by_key(self, requests: Iterable[Request]) -> dict[object, Request]:
        return {
            (name, *self.info(name).complete(values).values()): (name, values) for name, values in requests
        }

    def _whole_module(self, name: str, constants: Mapping[str, int]) -> Module:
        module = self.module(name, **constants)
        if isinstance(module, LargeModule):
            module.whole()
        return module

    def warm(self, *module_names: str, background: bool = False, **options: Any) -> Warming:
        """Load ahead of time what `modules_for` chooses, so that later calls assemble nothing."""
        return self.assemble(self.modules_for(*module_names, **options), background=background)


def load_kernel(name: str, *, package: str | None = None, device: object = None, arch: object = None) -> Any:
    """Find an installed kernel and choose its target. Returns a `Kernel`, of its interface class if any.

    `device` is an index, "cuda:1" or a torch device; the default is the current GPU. `arch="9.0"` names a
    compute capability in its place, and needs no GPU. With `device="cpu"`, the CPU device runs the kernel
    and acts as a GPU of `arch`. `package` settles a clash of names.
    """
    bundle = find_bundle(name, package)
    opened = open_device(device, arch, call=f"load_kernel({name!r}, {{}})")
    forced = environment.TARGET.read()
    bundle.choose_target(opened.arch, forced)
    return _interface(bundle)(bundle, opened.arch, opened.place, forced)


load_kernel.__module__ = "ptxwheel"  # pickles name it, and outlive any layout of ours


def _interface(bundle: Bundle) -> type[Kernel]:
    if bundle.interface is None:
        return Kernel
    module, _, attribute = bundle.interface.partition(":")
    where = f"The interface {bundle.interface!r} of kernel {bundle.kernel!r}"
    try:
        interface = operator.attrgetter(attribute)(importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        remedy = f"Reinstall {bundle.distribution}, or if it is yours, correct `interface` in kernel.toml."
        raise BundleError(f"{where} cannot be imported: {error}. {remedy}") from error
    if not (isinstance(interface, type) and issubclass(interface, Kernel)):
        raise BundleError(f"{where} is not a subclass of ptxwheel.Kernel. Correct it in kernel.toml.")
    return interface
