"""Runs the checks of `ptxwheel doctor`, and returns the findings as plain data."""

import os
import platform
from collections import Counter
from importlib import metadata
from typing import Any

import ptxwheel
from ptxwheel import assemblers, driver
from ptxwheel.assemblers import Assembler, Job, UnusableError
from ptxwheel.bundle import Bundle
from ptxwheel.cache import Settings, health
from ptxwheel.cli import cache, options, probe
from ptxwheel.errors import Error, NoDeviceError
from ptxwheel.loader.discovery import find_bundle, installed_kernels
from ptxwheel.loader.kernel import forced_target, select_target
from ptxwheel.loader.loading import forced_assembler, job_for
from ptxwheel.targets import Target, format_version

_PACKAGES = ("cuda-bindings", "torch", "triton")
_VARIABLE_PREFIXES = ("PTXWHEEL_", "CUDA_VISIBLE_DEVICES", "CUDA_DISABLE_", "CUDA_FORCE_", "CUDA_CACHE_")
_STAND_IN = Target(8, 0)


def _version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


class Checkup:
    """An "error" stops kernels from loading or running. A "warning" only costs time."""

    def __init__(self, arch_words: list[str] | None) -> None:
        self._arch_words = arch_words
        self._problems: list[dict[str, str]] = []
        self._forced_assembler: str | None = None
        self._forced_target: Target | None = None

    def run(self) -> dict[str, Any]:
        self._read_settings()
        bundles = self._bundles()
        shipped = {target for bundle in bundles for target in bundle.targets}
        archs = options.architectures(self._arch_words or [], shipped)
        driver_cuda, gpus = self._hardware()
        subjects = [(gpu.name, gpu.arch, gpu.index) for gpu in gpus]
        absent = [("no GPU", arch, None) for arch in archs or ([] if gpus else [_STAND_IN])]
        # With no GPU and no --arch, the stand-in only shows which assemblers work.
        judged = bundles if gpus or archs else []
        data = {
            "ptxwheel": ptxwheel.__version__,
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
            "packages": {name: _version_of(name) for name in _PACKAGES},
            "environment": {k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLE_PREFIXES)},
            "driver": driver_cuda,
            "kernels": [
                {
                    "kernel": bundle.kernel,
                    "distribution": bundle.distribution,
                    "release": bundle.release,
                    "targets": [str(target) for target in bundle.targets],
                }
                for bundle in bundles
            ],
            "devices": [self._device(*subject, judged) for subject in [*subjects, *absent]],
            "cache": self._cache(),
            "problems": self._problems,
        }
        return {"ok": not any(problem["severity"] == "error" for problem in self._problems), **data}

    def _note(self, severity: str, message: object, remedy: str = "") -> None:
        problem = {"severity": severity, "message": str(message), "remedy": remedy}
        if problem not in self._problems:
            self._problems.append(problem)

    def _read_settings(self) -> None:
        try:
            self._forced_assembler = forced_assembler()
        except Error as error:
            self._note("error", error)
        try:
            self._forced_target = forced_target()
        except Error as error:
            self._note("error", error)

    def _bundles(self) -> list[Bundle]:
        bundles = []
        for kernel in installed_kernels():
            try:
                bundles.append(find_bundle(kernel.name, kernel.package))
            except Error as error:
                self._note("error", error)
        return bundles

    def _hardware(self) -> tuple[str | None, list[driver.Device]]:
        cuda = None
        try:
            cuda = format_version(driver.version())
            return cuda, [driver.device(index) for index in range(max(driver.device_count(), 1))]
        except NoDeviceError as error:
            if not self._arch_words:
                remedy = (
                    "To run kernels on the CPU device, set PTXWHEEL_DEVICE=cpu. "
                    "To prepare a cache for another machine, check with `ptxwheel doctor --arch 9.0`."
                )
                self._note("error", f"No GPU can be used: {error}.", remedy)
        except Error as error:
            self._note("error", error, "Check the GPUs with `nvidia-smi`.")
        return cuda, []

    def _device(self, name: str, arch: Target, index: int | None, bundles: list[Bundle]) -> dict[str, Any]:
        trials = [(each, self._trial(each, arch, index)) for each in assemblers.candidates()]
        allowed = [(each, trial) for each, trial in trials if self._forced_assembler in (None, each.name)]
        return {
            "index": index,
            "name": name,
            "arch": str(arch),
            "assemblers": [trial for _, trial in trials],
            "kernels": [self._kernel(bundle, arch, index, allowed) for bundle in bundles],
        }

    def _trial(self, assembler: Assembler, arch: Target, index: int | None) -> dict[str, Any]:
        trial: dict[str, Any] = {"name": assembler.name, "label": assembler.label, "cuda": None}
        trial |= {"usable": False, "launch": None, "reason": "", "remedy": ""}
        try:
            trial["cuda"] = format_version(assembler.cuda())
            probe.try_assembler(assembler, arch, index)
        except UnusableError as error:
            return trial | {"reason": error.reason, "remedy": error.remedy}
        except Error as error:
            remedy = "Check with `nvidia-smi` that the GPU is healthy, has free memory and is not exclusive."
            self._note("error", f"The test launch on GPU {index} failed: {error}.", remedy)
            return trial | {"launch": "failed", "reason": str(error), "remedy": remedy}
        return trial | {"usable": True, "launch": None if index is None else "passed"}

    def _kernel(
        self, bundle: Bundle, arch: Target, index: int | None, trials: list[tuple[Assembler, dict[str, Any]]]
    ) -> dict[str, Any]:
        """The target that a GPU gets, and how many of its modules each assembler would take."""
        subject = f"{bundle.kernel} on {arch.sm}"
        try:
            target = select_target(bundle, arch, self._forced_target)
            infos = list(bundle.modules(target).values())
        except Error as error:
            self._note("error", f"{subject}: {error}")
            return {"kernel": bundle.kernel, "target": None, "modules_by_assembler": {}}
        taken: Counter[str] = Counter()
        for info in infos:
            job = job_for(info, target, arch, index, self._forced_assembler)
            chosen = self._first_to_take(job, trials, subject)
            taken[chosen.name if chosen else "none"] += 1
            if chosen and chosen.links and info.whole_program:
                message = f"{subject}: linking slows some modules down."
                self._note("warning", message, "Unset PTXWHEEL_ASSEMBLER.")
        if taken["driver"] and not self._forced_assembler:
            self._note(
                "warning",
                f"{subject}: some modules go to the driver as PTX. They run at full speed, but only the "
                "driver's own cache keeps them, and each process that starts before then assembles its own.",
                "Run `pip install --upgrade nvidia-cuda-nvcc-cu12` for a ptxas.",
            )
        return {"kernel": bundle.kernel, "target": str(target), "modules_by_assembler": dict(taken)}

    def _first_to_take(
        self, job: Job, trials: list[tuple[Assembler, dict[str, Any]]], subject: str
    ) -> Assembler | None:
        reasons, remedies = [], []
        for assembler, trial in trials:
            try:
                if not trial["usable"]:
                    raise UnusableError(trial["reason"], trial["remedy"])
                assembler.check(job)
                return assembler
            except UnusableError as error:
                reasons.append(f"{assembler.label}: {error.reason}")
                remedies.append(error.remedy)
        message = f"{subject}: no assembler can take some modules ({'; '.join(reasons)})."
        self._note("error", message, " Or: ".join(dict.fromkeys(filter(None, remedies))))
        return None

    def _cache(self) -> dict[str, Any]:
        settings = Settings.from_environment()
        for problem in settings.problems:
            self._note("warning", problem)
        writable = lockable = False
        if root := settings.root:
            remedy = "Set PTXWHEEL_CACHE_DIR to a writable folder of your own."
            if fault := health.write_fault(root):
                self._note("warning", f"The cache cannot be written: {fault}.", remedy)
            else:
                writable = True
                fault = health.lock_fault(root)
                lockable = not fault
                if fault:
                    message = f"The cache has no locks, so processes may repeat each other's work: {fault}."
                    self._note("warning", message, "Set PTXWHEEL_CACHE_DIR to a folder on a local disk.")
        for place in [*([root] if root and writable else []), *settings.layers]:
            if fault := health.read_fault(place):
                remedy = "Its files must belong to you or root, be readable, and be writable by nobody else."
                self._note("warning", f"The cache at {place} is not all usable: {fault}.", remedy)
        return {**cache.describe(settings), "writable": writable, "lockable": lockable}
