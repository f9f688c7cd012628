"""The operators `torch.ops.ptxwheel.*`: their arguments, shapes and gradients. `calls.py` is their front."""
