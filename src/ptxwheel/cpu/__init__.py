"""The CPU device: it executes PTX on the host's cores, and checks what a GPU would not."""
