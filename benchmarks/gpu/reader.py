"""The floor under decoding: a kernel that only reads the bytes."""

import torch

from ptxwheel import load_ptx

THREADS, LOADS, VECTOR_BYTES = 256, 4, 16
MARK = 0x5EED5EED

# Each thread combines its vectors, and reports if they give MARK, so that no load can be left out.
_LOAD = """
    min.u64 %at, %index, %last; mad.lo.u64 %at, %at, 16, %base; add.u64 %index, %index, {threads};
    ld.global.nc.v4.u32 {{%a{i}, %b{i}, %c{i}, %d{i}}}, [%at];"""
_COMBINE = "xor.b32 %sum, %sum, %{part}{i};"
PTX = f"""
.version 7.0
.target sm_50
.address_size 64
.visible .entry read(.param .u64 data, .param .u64 last, .param .u64 found)
{{
    .reg .pred %p; .reg .b32 %sum, %block, %thread, %a<{LOADS}>, %b<{LOADS}>, %c<{LOADS}>, %d<{LOADS}>;
    .reg .b64 %base, %last, %index, %at;
    ld.param.u64 %base, [data]; cvta.to.global.u64 %base, %base; ld.param.u64 %last, [last];
    mov.u32 %block, %ctaid.x; mov.u32 %thread, %tid.x; cvt.u64.u32 %index, %thread;
    mad.wide.u32 %index, %block, {THREADS * LOADS}, %index;
    {"".join(_LOAD.format(i=i, threads=THREADS) for i in range(LOADS))}
    mov.u32 %sum, 0; {" ".join(_COMBINE.format(part=part, i=i) for i in range(LOADS) for part in "abcd")}
    setp.eq.u32 %p, %sum, {MARK}; ld.param.u64 %at, [found]; @%p st.u32 [%at], %sum;
    ret;
}}
"""


class Reader:
    def __init__(self, index, device):
        self._read = load_ptx(PTX, device=index).function("read")
        self._found = torch.zeros(1, dtype=torch.int32, device=device)

    def __call__(self, tensor):
        vectors = tensor.nbytes // VECTOR_BYTES
        self._read(tensor, vectors - 1, self._found, grid=-(-vectors // (THREADS * LOADS)), block=THREADS)

    def check(self):
        """Raise unless a mark is noticed, wherever it is put."""
        words = 3 * THREADS * LOADS * VECTOR_BYTES // 4
        for place in (*range(0, words, 501), words - 1):
            data = self._found.zero_().new_zeros(words)
            data[place] = MARK
            self(data)
            if self._found.item() != MARK:
                raise AssertionError(f"the read-only kernel skips word {place}")
