"""How fast the CPU device runs, loads and compiles."""
