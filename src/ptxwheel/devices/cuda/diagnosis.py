"""What `ptxwheel doctor` finds out about the driver, the GPUs and the assemblers."""

import random
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ptxwheel import assemblers, driver, environment
from ptxwheel.assemblers import Assembler, Job, UnusableError
from ptxwheel.assemblers.in_driver import as_refusal
from ptxwheel.bundle import Bundle
from ptxwheel.devices.cuda.loading import job_for
from ptxwheel.errors import DriverError, Error, NoDeviceError
from ptxwheel.targets import Target, format_version

_STAND_IN = Target(8, 0)
_PTX_VERSION = (6, 0)
_PTX = """\
.version 6.0
.target sm_50
.address_size 64

.visible .entry probe(.param .u64 destination)
{
    .reg .b32 %value;
    .reg .b64 %address;
    ld.param.u64 %address, [destination];
    cvta.to.global.u64 %address, %address;
    mov.u32 %value, VALUE;
    st.global.u32 [%address], %value;
    ret;
}
"""


class Diagnosis:
    def __init__(self, note: Callable[..., None], forced_target: Target | None) -> None:
        self._note, self._forced_target = note, forced_target
        self._forced_assembler = None
        try:
            self._forced_assembler = environment.ASSEMBLER.read()
        except Error as error:
            note("error", error)

    def run(self, archs: Sequence[Target], bundles: Sequence[Bundle], needs_gpu: bool) -> dict[str, Any]:
        """Reports on this machine's GPUs, and on absent ones of `archs`."""
        driver_cuda, gpus = self._hardware(is_needed=needs_gpu)
        subjects = [(gpu.name, gpu.arch, gpu.index) for gpu in gpus]
        absent = [("no GPU", arch, None) for arch in archs or ([] if gpus else [_STAND_IN])]
        # With no GPU and no --arch, the stand-in only shows which assemblers work.
        judged = [bundle for bundle in bundles if bundle.ptx_targets] if gpus or archs else []
        return {
            "driver": driver_cuda,
            "devices": [self._device(*each, judged) for each in [*subjects, *absent]],
        }

    def _hardware(self, is_needed: bool) -> tuple[str | None, list[driver.Device]]:
        cuda = None
        try:
            cuda = format_version(driver.version())
            return cuda, [driver.device(index) for index in range(max(driver.device_count(), 1))]
        except NoDeviceError as error:
            if is_needed:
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
            _try_assembler(assembler, arch, index)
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
            target = bundle.choose_target(arch, self._forced_target)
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


def _try_assembler(assembler: Assembler, arch: Target, device: int | None) -> None:
    """Raise UnusableError if the assembler cannot serve this GPU, and DriverError if its code runs wrong."""
    # A new value each time, or the driver's own cache could hide a JIT compiler that is missing.
    value = random.randrange(1, 2**31)
    job = Job(_PTX_VERSION, arch, device)
    assembler.check(job)
    image = assembler.assemble(job, _PTX.replace("VALUE", str(value)))
    if device is None:
        return
    try:
        module = driver.load_module(image, device)
    except DriverError as error:
        raise as_refusal(error) from None
    memory = driver.Allocation(4, device, 0)
    driver.zero(memory.pointer, 4, device, 0)
    entry = driver.EntryPoint(module, "probe", [0], 8)
    entry.launch(struct.pack("<Q", memory.pointer), (1, 1, 1), (1, 1, 1), 0, 0)
    (written,) = struct.unpack("<I", driver.read(memory.pointer, 4, device))
    if written != value:
        raise DriverError(f"the test kernel wrote {written} and should have written {value}")
