"""Folders that the `kernels` package loads in place of the Hugging Face hub's flash attention."""

import os

__all__: list[str] = []

_REPOSITORIES = ("flash-attn2", "flash-attn3", "vllm-flash-attn3", "flash-attn4")


def overrides() -> list[str]:
    """Entries for the variable LOCAL_KERNELS. There are none if it cannot hold this folder's path."""
    drive, folder = os.path.splitdrive(os.path.dirname(os.path.abspath(__file__)))
    # It is split at colons even on Windows, where a path without its drive is on the current one.
    if ":" in folder or drive.lower() != os.path.splitdrive(os.getcwd())[0].lower():
        return []
    return [
        f"kernels-community/{name}={os.path.join(folder, name.replace('-', '_'))}" for name in _REPOSITORIES
    ]
