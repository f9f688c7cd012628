"""kernels-community/flash-attn2."""

from typing import Any

from ptxwheel.flash_attn import *  # noqa: F403
from ptxwheel.flash_attn import bert_padding, extension, flash_attn_interface  # noqa: F401
from ptxwheel.flash_attn.extension import bwd, fwd, fwd_kvcache  # noqa: F401


# These two take the sequences' boundaries earlier than flash-attn's do.
def varlen_fwd(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, out: Any = None, *rest: Any, **options: Any
) -> Any:
    return extension.varlen_fwd(q, k, v, out, cu_seqlens_q, cu_seqlens_k, *rest, **options)


def varlen_bwd(
    dout: Any, q: Any, k: Any, v: Any, out: Any, softmax_lse: Any, cu_seqlens_q: Any, cu_seqlens_k: Any,
    dq: Any = None, dk: Any = None, dv: Any = None, *rest: Any, **options: Any,
) -> Any:  # fmt: skip
    return extension.varlen_bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, *rest, **options
    )
