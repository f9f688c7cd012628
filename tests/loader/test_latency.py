"""The first load against the cached load, in fresh processes with a real linker."""

from ptxwheel import load_kernel
from tests.support.processes import load_afresh


def test_the_second_load_links_nothing_and_is_much_faster(capsys):
    kernel = load_kernel("fattn", arch="8.0")
    largest = max(kernel.modules, key=lambda name: kernel.info(name).ptx_bytes)
    first, *later = (load_afresh(largest, kernel="fattn") for _ in range(3))
    cached = min(later, key=lambda result: result.seconds)  # a busy machine may stall one of them
    with capsys.disabled():
        print(
            f"\nfattn/{largest}: first load {first.seconds * 1e3:.0f} ms ({first.assembler}), "
            f"cached load {cached.seconds * 1e3:.1f} ms"
        )
    assert (first.origin, first.assembler) == ("jit", "nvjitlink")
    assert "cuda.bindings.nvjitlink" in first.imported
    for result in later:
        assert (result.origin, result.digest) == ("cache", first.digest)
        assert not {"cuda.bindings.nvjitlink", "ptxwheel.assemblers"} & set(result.imported)
    assert cached.seconds * 10 < first.seconds
