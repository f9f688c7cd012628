"""ptxwheel's attention in Hugging Face transformers.

ptxwheel.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="ptxwheel", dtype="bfloat16")
"""

import transformers

from ptxwheel.errors import UnsupportedError

__all__ = ["NAME", "register"]

NAME = "ptxwheel"  # transformers routes any name with "flash" in it to flash-attn
_OLDEST = (4, 57)


def register() -> None:
    """Make `attn_implementation="ptxwheel"` available. Calling it again does no harm."""
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        raise UnsupportedError(
            f"ptxwheel needs transformers 4.57 or later, and this is {transformers.__version__}: upgrade it"
        )
    from ptxwheel.transformers import attention, hooks, masks

    # Some releases switch to the second name for continuous batching.
    for name in (NAME, f"paged|{NAME}"):
        transformers.AttentionInterface.register(name, attention.attention_forward)
    # Without this, models would pass no mask at all, and padding would be attended to.
    transformers.AttentionMaskInterface.register(NAME, masks.make_mask)
    hooks.install(NAME)
