"""Decode and prefill over quantised caches, against our own time over 16 bits."""

from functools import partial

import torch

from benchmarks.gpu import decode, prefill
from benchmarks.gpu.checking import Expected, admit
from benchmarks.gpu.masks import causal as is_causal
from benchmarks.gpu.results import OURS, Row, Table, rows_where
from ptxwheel.fattn.check.formats import Format
from ptxwheel.fattn.check.formats import Row as StoredRow

CASES = [*decode.CASES, *(case for case in prefill.CASES if case.length == 4096)]
QUICK = [decode.CASES[1], prefill.Case(128, True, 4096)]
LEAST_DECODE_GAINS = {"q8_0": 1.6, "fp8": 1.6, "q4_0": 2.2}
LEAST_PREFILL_SHARE, JUDGED_KEYS = 0.8, 32768
SMALLEST = "q4_0"  # where partial results weigh most
UNCLUSTERED = f"{OURS}, {SMALLEST}, no clusters"


class Cache:
    """K and V of [batch, length, heads, head size] in one format. With `v_size`, V is a view of K."""

    def __init__(self, fattn, name, k, v, v_size=None):
        self.name, self.options = name, {"kv_format": name}
        if name == "fp8":
            self.options |= {"k_scale": 1.0, "v_scale": 1.0}
        self._v_bytes = v_size and self._bytes(v_size)
        self.buffers = k.new_empty(2, *k.shape[:3], self._bytes(k.shape[3]), dtype=torch.uint8)
        fattn.append(*self.buffers, k, v, k.new_zeros(len(k), dtype=torch.int32), **self.options)
        if v_size:
            self.buffers = self.buffers[:1]

    def _bytes(self, size):
        return StoredRow(Format[self.name], size).nbytes

    def tensors(self, buffers):
        return buffers[0], buffers[-1][..., : self._v_bytes]

    def values(self):
        return [self._dequantise(each) for each in self.tensors(self.buffers)]

    def _dequantise(self, stored):
        if self.name == "fp8":
            return stored.view(torch.float8_e4m3fn).float()
        blocks = stored.unflatten(3, (-1, Format[self.name].block_bytes))
        scales, data = blocks[..., :2].contiguous().view(torch.float16).float(), blocks[..., 2:]
        levels = data.view(torch.int8) if self.name == "q8_0" else torch.cat([data & 15, data >> 4], -1) - 8.0
        return (scales * levels).flatten(3)


def contender(name):
    return f"{OURS}, {name}"


def gain(name):
    return f"speed of {name} ÷ 16 bits"


def measure(rig, case):
    row = Row(case.name)
    (_decode if isinstance(case, decode.Case) else _prefill)(rig, case, row)
    for name in LEAST_DECODE_GAINS:
        row.compare(gain(name), OURS, contender(name))
    return row


def _decode(rig, case, row):
    """Each graph passes over as many bytes as in the suite `decode`, so that the L2 cannot help."""
    fattn, v_size = rig.kernel(), case.v_size if case.v_in_k else None
    q = rig.random(case.batch, case.queries, case.heads, case.qk_size)
    plain = rig.random(1 if case.v_in_k else 2, case.batch, case.keys, case.kv_heads, case.qk_size)
    replays, counts, reader = {}, {}, rig.reader()

    def enter(name, attend, buffers, tensors, expected, **options):
        copies = [buffers.clone() for _ in range(max(2, round(case.all_buffers_bytes / buffers.nbytes)))]
        calls = [partial(attend, q, *tensors(each), **options) for each in copies]
        if admit(rig, row, name, calls[0], expected):
            replays[name], counts[name] = rig.graphed(name, partial(decode.call_each, calls)), len(calls)
        return copies

    def plain_tensors(buffers):
        return buffers[0], buffers[-1][..., :v_size]

    kept = [
        enter(OURS, fattn, plain, plain_tensors, Expected(q, *plain_tensors(plain)))
    ]  # a graph holds only addresses
    for name in LEAST_DECODE_GAINS:
        cache = Cache(fattn, name, plain[0], plain[-1], v_size)
        inputs = cache.buffers, cache.tensors, Expected(q, *cache.values())
        if name == SMALLEST:
            kept.append(enter(UNCLUSTERED, decode.without_clusters(rig), *inputs, **cache.options))
        kept.append(enter(contender(name), fattn, *inputs, **cache.options))
        if rig.allows(row, floor := f"{decode.FLOOR}, {name}"):
            reads = [partial(reader, each) for each in kept[-1]]
            replays[floor], counts[floor] = rig.graphed(floor, partial(decode.call_each, reads)), len(reads)
    row.values = {name: 1e6 * seconds / counts[name] for name, seconds in rig.seconds(replays).items()}
    row.compare(decode.OVER_UNCLUSTERED, contender(SMALLEST), UNCLUSTERED)


def _prefill(rig, case, row):
    fattn, on_mma = rig.kernel(), rig.kernel()
    on_mma.override(family="prefill")
    (q, k, v), visible = rig.random(3, *case.shape).unbind(), is_causal if case.causal else None
    calls = {OURS: (partial(on_mma, q, k, v, causal=case.causal), Expected(q, k, v, visible))}
    for name in LEAST_DECODE_GAINS:
        cache = Cache(fattn, name, k, v)
        call = partial(fattn, q, *cache.tensors(cache.buffers), causal=case.causal, **cache.options)
        calls[contender(name)] = call, Expected(q, *cache.values(), visible)
    replays = {
        name: rig.graphed(name, call)
        for name, (call, right) in calls.items()
        if admit(rig, row, name, call, right)
    }
    row.values = {name: 1e6 * seconds for name, seconds in rig.seconds(replays).items()}


def tabulate(rows):
    decodes = {case: row for case, row in rows.items() if isinstance(case, decode.Case)}
    decoding = Table("Decode over a quantised cache", "µs per call", list(decodes.values()))
    prefilling = Table("Prefill over a quantised cache, and on mma.sync over 16 bits", "µs per call")
    prefilling.rows = rows_where(rows, lambda case: case not in decodes)
    for name, least in LEAST_DECODE_GAINS.items():
        decoding.require(
            gain(name), least=least, among=rows_where(decodes, lambda case: case.keys == JUDGED_KEYS)
        )
        prefilling.require(gain(name), least=LEAST_PREFILL_SHARE)
    decoding.require(decode.OVER_UNCLUSTERED, most=decode.MOST_OVER_UNCLUSTERED)
    return decoding, prefilling
