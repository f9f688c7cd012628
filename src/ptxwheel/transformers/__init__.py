"""ptxwheel's attention in Hugging Face transformers.

ptxwheel.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="ptxwheel", dtype="bfloat16")
"""

import inspect

from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ptxwheel.errors import UnsupportedError
from ptxwheel.transformers.attention import attention_forward
from ptxwheel.transformers.masks import make_mask

__all__ = ["NAME", "register"]

NAME = "ptxwheel"  # transformers routes any name with "flash" in it to flash-attn


def register() -> None:
    """Make `attn_implementation="ptxwheel"` available. Calling it again does no harm."""
    if "q_offset" not in inspect.signature(masking_utils.sdpa_mask).parameters:
        raise UnsupportedError("this release of transformers has an older mask interface: upgrade it")
    AttentionInterface.register(NAME, attention_forward)
    # Without this, models would pass no mask at all, and padding would be attended to.
    AttentionMaskInterface.register(NAME, make_mask)
