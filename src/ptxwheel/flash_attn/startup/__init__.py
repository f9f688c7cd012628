"""The folder that `ptxwheel run` puts on PYTHONPATH. Nothing else belongs in it."""
