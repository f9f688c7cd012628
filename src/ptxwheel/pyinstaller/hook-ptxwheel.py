"""Adds every installed kernel with its interface, cuda-bindings, and the assemblers of NVIDIA's wheels."""

import json
import os
from pathlib import Path

from PyInstaller.config import CONF
from PyInstaller.utils.hooks import (
    collect_data_files,
    collect_submodules,
    copy_metadata,
    get_module_file_attribute,
)

from ptxwheel.assemblers.wheels import NVIDIA_PTXAS, NVJITLINK, find_in_wheels
from ptxwheel.bundle import Bundle
from ptxwheel.bundle.wheel_paths import FOLDER, REGISTRATION_SUFFIX, normalize_name
from ptxwheel.loader.discovery import find_bundle, installed_kernels

# A program that uses one of these imports it by name. The adapters would bring torch along.
_ON_REQUEST = (
    "cli",
    "flash_attn",
    "flash_attn_interface",
    "pyinstaller",
    "selftest",
    "torch",
    "transformers",
)
_FOR_TORCH_EXTENSIONS = "ptxwheel.host.torch_"


def _is_needed(module: str) -> bool:
    is_on_request = module.partition(".")[2].partition(".")[0] in (*_ON_REQUEST, "__main__")
    return not (is_on_request or module.startswith(_FOR_TORCH_EXTENSIONS))


def _imports_of_extension(bundle: Bundle) -> list[str]:
    """Nothing for a kernel. An extension's modules are its source files."""
    modules = [name for target in bundle.targets[:1] for name in bundle.modules(target)]
    if not any(name.endswith(".cu") for name in modules):
        return []
    uses_torch = b"aoti_torch_" in Path(get_module_file_attribute(bundle.kernel)).read_bytes()
    return [bundle.kernel, *(collect_submodules("ptxwheel.host") if uses_torch else ())]


# cuda-bindings is compiled, so PyInstaller cannot read its imports. It is absent on macOS.
hiddenimports = [*collect_submodules("ptxwheel", _is_needed), *collect_submodules("cuda.bindings")]
hiddenimports += collect_submodules("cuda.pathfinder")
datas = collect_data_files("ptxwheel", includes=["cpu/core/**/*", "fattn/default_tables/*"])
datas += copy_metadata("ptxwheel")
binaries = [
    (file.path, os.path.dirname(name))
    for name in (*NVIDIA_PTXAS, *NVJITLINK.values())
    if (file := next(find_in_wheels(name), None))
]

for kernel in installed_kernels():
    bundle = find_bundle(kernel.name, kernel.package)  # which refuses a stale one
    folder = f"{kernel.package.replace('.', '/')}/{FOLDER}"
    # Written anew, since that of an editable install leads back to the source tree.
    registration = Path(CONF["workpath"], normalize_name(bundle.distribution) + REGISTRATION_SUFFIX)
    registration.write_text(json.dumps({"package": kernel.package, "bundles": folder}), "utf-8")
    datas += [(kernel.path, folder), (str(registration), ".")]
    hiddenimports += _imports_of_extension(bundle)
    if bundle.interface:
        hiddenimports.append(bundle.interface.partition(":")[0])
