"""From the name of a kernel to its loaded modules: discovery, target selection, the cache and warming."""
