"""Named as in flash-attn, but written in plain PyTorch."""
