"""ptxwheel's attention in Hugging Face transformers.

ptxwheel.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="ptxwheel", dtype="bfloat16")
"""

from typing import TYPE_CHECKING, Any

import transformers

from ptxwheel.errors import UnsupportedError

if TYPE_CHECKING:
    from ptxwheel.transformers.cache import QuantisedCache

__all__ = ["NAME", "QuantisedCache", "register"]

NAME = "ptxwheel"  # transformers routes any name with "flash" in it to flash-attn
_OLDEST = (4, 57)


def register() -> None:
    """Make `attn_implementation="ptxwheel"` available. Calling it again does no harm."""
    _require_recent_release()
    from ptxwheel.transformers import attention, hooks, mask_patterns

    # Some releases switch to the second name for continuous batching.
    for name in (NAME, f"paged|{NAME}"):
        transformers.AttentionInterface.register(name, attention.attention_forward)
    # Without this, models would pass no mask at all, and padding would be attended to.
    transformers.AttentionMaskInterface.register(NAME, mask_patterns.make_mask)
    hooks.install(NAME)


def __getattr__(name: str) -> Any:
    """The cache is imported on first use, since its base classes are missing from older releases."""
    if name != "QuantisedCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _require_recent_release()
    from ptxwheel.transformers.cache import QuantisedCache

    return QuantisedCache


def _require_recent_release() -> None:
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        raise UnsupportedError(
            f"ptxwheel needs transformers 4.57 or later, and this is {transformers.__version__}: upgrade it"
        )
