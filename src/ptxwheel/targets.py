"""Targets: how they are spelt, which GPUs each runs on, and which CUDA release first knows each."""

import functools
import re
from collections.abc import Iterable

from ptxwheel.errors import TargetError
from ptxwheel.records import Record

Version = tuple[int, int]
"""A PTX ISA version or a CUDA release, as (major, minor)."""

OLDEST_SUPPORTED_CUDA: Version = (12, 0)
"""cuda-bindings needs a driver this new, however old the PTX is."""

# For each capability, the first PTX version that can name it.
_FIRST_PTX: dict[Version, Version] = {
    (5, 0): (4, 0), (5, 2): (4, 1), (5, 3): (4, 2), (6, 0): (5, 0), (6, 1): (5, 0), (6, 2): (5, 0),
    (7, 0): (6, 0), (7, 2): (6, 1), (7, 5): (6, 3), (8, 0): (7, 0), (8, 6): (7, 1), (8, 7): (7, 4),
    (8, 8): (9, 0), (8, 9): (7, 8), (9, 0): (7, 8), (10, 0): (8, 6), (10, 1): (8, 6), (10, 3): (8, 8),
    (11, 0): (9, 0), (12, 0): (8, 7), (12, 1): (8, 8),
}  # fmt: skip

# For each PTX version, the first released CUDA toolkit that reads it. There was no toolkit 12.7.
PTX_RELEASES: dict[Version, Version] = {
    (4, 0): (6, 0), (4, 1): (6, 5), (4, 2): (7, 0), (4, 3): (7, 5), (5, 0): (8, 0), (6, 0): (9, 0),
    (6, 1): (9, 1), (6, 2): (9, 2), (6, 3): (10, 0), (6, 4): (10, 1), (6, 5): (10, 2), (7, 0): (11, 0),
    (7, 1): (11, 1), (7, 2): (11, 2), (7, 3): (11, 3), (7, 4): (11, 4), (7, 5): (11, 5), (7, 6): (11, 6),
    (7, 7): (11, 7), (7, 8): (11, 8), (8, 0): (12, 0), (8, 1): (12, 1), (8, 2): (12, 2), (8, 3): (12, 3),
    (8, 4): (12, 4), (8, 5): (12, 5), (8, 6): (12, 8), (8, 7): (12, 8), (8, 8): (12, 9), (9, 0): (13, 0),
}  # fmt: skip

# The Linux driver branch that came with each CUDA release.
_DRIVER_BRANCHES: dict[Version, int] = {
    (9, 0): 384, (9, 1): 390, (9, 2): 396, (10, 0): 410, (10, 1): 418, (10, 2): 440, (11, 0): 450,
    (11, 1): 455, (11, 2): 460, (11, 3): 465, (11, 4): 470, (11, 5): 495, (11, 6): 510, (11, 7): 515,
    (11, 8): 520, (12, 0): 525, (12, 1): 530, (12, 2): 535, (12, 3): 545, (12, 4): 550, (12, 5): 555,
    (12, 6): 560, (12, 8): 570, (12, 9): 575, (13, 0): 580,
}  # fmt: skip

# The names that TORCH_CUDA_ARCH_LIST accepts, without the Jetson GPUs.
_GENERATIONS = {
    "maxwell": "5.0 5.2", "pascal": "6.0 6.1", "volta": "7.0", "turing": "7.5", "ampere": "8.0 8.6",
    "ada": "8.9", "hopper": "9.0", "blackwell": "10.0 12.0",
}  # fmt: skip

_SPELLING = r"(?:sm|compute)?[_-]?([1-9][0-9]?)\.?([0-9])([af]?)(?:\+ptx|-real|-virtual)?"
_LONGEST_SPELLING = 100
_SPELLING_HELP = 'Write a compute capability such as "8.0", "9.0a", "10.0f", "sm_80" or 120.'


@functools.total_ordering
class Target(Record):
    """A compute capability and a suffix. "a" runs only on it, "f" on its family, and "" on all later GPUs."""

    major: int
    minor: int
    suffix: str = ""
    format: str = "ptx"
    """The kind of portable code that is shipped for it."""

    def __lt__(self, other: "Target") -> bool:
        return self.values() < other.values() if isinstance(other, Target) else NotImplemented

    def __str__(self) -> str:
        return f"{'vulkan' if self.format == 'spirv' else ''}{self.major}.{self.minor}{self.suffix}"

    @property
    def capability(self) -> Version:
        return self.major, self.minor

    @property
    def sm(self) -> str:
        return f"sm_{self.major}{self.minor}{self.suffix}"

    @property
    def machine_name(self) -> str:
        """What code for it is called in logs and in the cache."""
        return self.sm if self.format == "ptx" else "vulkan"

    @property
    def compute(self) -> str:
        return f"compute_{self.major}{self.minor}{self.suffix}"

    def runs_on(self, device: "Target") -> bool:
        """Whether PTX for this target can be assembled for `device`, whose own suffix does not matter."""
        if self.format != device.format:
            return False
        if self.capability == device.capability:
            return True
        if self.suffix == "f":
            # 10.1 is a family of its own, which CUDA 13 renamed to 11.0.
            same_family = self.major == device.major and (10, 1) not in (self.capability, device.capability)
            return same_family and self.minor < device.minor
        return not self.suffix and self.capability < device.capability


VULKAN = Target(1, 2, format="spirv")
"""The target of shaders: SPIR-V 1.5, which runs on Vulkan 1.2 and later."""


def parse_target(value: object) -> Target:
    """Read one target as torch, CMake or nvcc spell it, as a number, or as a (major, minor) tuple."""
    if isinstance(value, Target):
        return value
    try:
        text = f"{value[0]}.{value[1]}" if isinstance(value, tuple) and len(value) == 2 else str(value)
    except ValueError:  # Python refuses to print thousands of digits
        text = None
    if text is None or len(text.strip()) > _LONGEST_SPELLING:
        raise TargetError(f"A target has at most {_LONGEST_SPELLING} characters. {_SPELLING_HELP}")
    if text.strip().lower().startswith(("vulkan", "spirv", "spir-v")):
        if text.strip().lower() not in ("vulkan", str(VULKAN)):
            raise TargetError(f'{value!r} is not a target. Write "{VULKAN}", which later versions also run.')
        return VULKAN
    match = re.fullmatch(_SPELLING, text.strip().lower())
    # A bare 12 would read as 1.2, which no one means.
    if not match or int(match[1]) < 3:
        raise TargetError(f"{value!r} is not a target. {_SPELLING_HELP}")
    target = Target(int(match[1]), int(match[2]), match[3])
    first_major = {"": 0, "a": 9, "f": 10}[target.suffix]
    if target.major < first_major:
        raise TargetError(
            f"{value!r} is not a target: the suffix {target.suffix!r} exists from {first_major}.0 on. "
            f'Write "{target.major}.{target.minor}".'
        )
    return target


def parse_targets(value: object) -> tuple[Target, ...]:
    """Read a list of targets, or a string of them, into a sorted tuple without repeats."""
    targets: set[Target] = set()
    for item in value if isinstance(value, list | tuple | set | frozenset) else [value]:
        if not isinstance(item, str):
            targets.add(parse_target(item))
            continue
        without_flags = re.sub(r"(?i)--?(gencode|generate-code)=?|-{0,2}\b(arch|code)=", " ", item)
        for word in re.findall(r"""[^\s;,"'\[\]]+""", without_flags):
            members = _GENERATIONS.get(word.lower().removesuffix("+ptx"), word)
            targets.update(map(parse_target, members.split()))
    if not targets:
        raise TargetError(f"The list of targets is empty. {_SPELLING_HELP}")
    return tuple(sorted(targets))


def choose_target(shipped: Iterable[Target], device: Target) -> Target:
    """The highest shipped target that runs on `device`. At one capability, a beats f beats plain."""
    targets = sorted(shipped)
    usable = [target for target in targets if target.runs_on(device)]
    if not usable and device.format == VULKAN.format:
        raise TargetError(
            f"No shipped target runs on Vulkan. The shipped targets are {', '.join(map(str, targets))}. "
            f"Build the wheel with {VULKAN} in its matrix, from a kernel that has .slang or .spv modules."
        )
    if not usable and targets == [VULKAN]:
        raise TargetError(f'The only shipped target is {VULKAN}. Load the kernel with device="vulkan".')
    if not usable:
        capability = format_version(device.capability)
        raise TargetError(
            f"No shipped target runs on compute capability {capability}. The shipped targets are "
            f"{', '.join(map(str, targets))}. Build the wheel with {capability} in arch_matrix.toml, or with "
            f"`-C archs={capability}`."
        )
    return max(usable, key=lambda target: (target.capability, ("", "f", "a").index(target.suffix)))


def first_ptx_version(target: Target) -> Version:
    """The oldest PTX version that can name `target`; the newest one known, for a future target."""
    by_suffix = {"": (0, 0), "a": (8, 0), "f": (8, 8)}[target.suffix]
    return max(by_suffix, _FIRST_PTX.get(target.capability, max(PTX_RELEASES)))


def oldest_cuda(ptx_version: Version, device: Target) -> Version:
    """The oldest CUDA release whose assembler knows both `ptx_version` and `device`."""
    needed = max(ptx_version, first_ptx_version(device))
    # Since CUDA 12.0 and PTX 8.0, the two have been four majors apart.
    return PTX_RELEASES.get(needed, (needed[0] + 4, needed[1]))


def oldest_driver(cuda: Version) -> tuple[Version, int | None]:
    """The CUDA release and Linux branch of the oldest driver that loads PTX which needs release `cuda`."""
    cuda = max(cuda, OLDEST_SUPPORTED_CUDA)
    return cuda, driver_branch(cuda)


def driver_branch(cuda: Version) -> int | None:
    """The Linux driver branch that came with a CUDA release (525 for 12.0), where known."""
    return _DRIVER_BRANCHES.get(cuda)


def format_version(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
