"""Decoding. One graph holds calls over distinct KV buffers, so many that the L2 cannot help."""

from functools import partial
from typing import NamedTuple

import torch

from benchmarks.gpu import peers
from benchmarks.gpu.checking import Expected, admit
from benchmarks.gpu.results import OURS, Row, Table, rows_where


class Case(NamedTuple):
    like: str
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    qk_size: int
    v_size: int  # where it is smaller, V is a view of K
    all_buffers_bytes: int = 2 * 10**9

    @property
    def name(self):
        return (
            f"{self.like}, batch {self.batch}, {self.queries} x {self.keys:,}, {self.kv_bytes / 1e6:,.0f} MB"
        )

    @property
    def v_in_k(self):
        return self.v_size < self.qk_size

    @property
    def kv_bytes(self):
        return 2 * self.batch * self.keys * self.kv_heads * self.qk_size * (1 if self.v_in_k else 2)


CASES = (
    Case("Llama 3", 1, 1, 4096, 32, 8, 128, 128),
    Case("Llama 3", 1, 1, 32768, 32, 8, 128, 128),
    Case("Llama 3", 32, 1, 8192, 32, 8, 128, 128),
    Case("gpt-oss", 1, 1, 32768, 64, 8, 64, 64),
    Case("Gemma", 1, 1, 32768, 16, 8, 256, 256),
    Case("Gemma", 1, 4, 32768, 16, 8, 256, 256),
    Case("Gemma 4", 1, 1, 32768, 32, 4, 512, 512),
    Case("Gemma 4", 1, 4, 32768, 32, 4, 512, 512),
    Case("DeepSeek", 1, 1, 32768, 16, 1, 576, 512),
    Case("DeepSeek", 32, 1, 8192, 16, 1, 576, 512),
    Case("Llama 3", 4, 1, 2048, 32, 8, 128, 128),
    Case("Qwen2.5", 1, 1, 6000, 14, 2, 64, 64),
)
QUICK = CASES[1], CASES[2], CASES[8]
LARGE_BYTES, PAGE_SIZE = 10**8, 16
MOST_OVER_UNCLUSTERED = 1.02  # where the planner takes no cluster, the two differ only by noise
PAGED, UNCLUSTERED, FLOOR = f"{OURS}, paged", f"{OURS}, no clusters", "read only"
PEERS = {
    peers.CUDNN: partial(peers.sdpa, peers.CUDNN),
    peers.FLASH: partial(peers.folded, partial(peers.sdpa, peers.FLASH)),
    peers.MATMUL: partial(peers.folded, peers.matmul),
}
OVER_BEST, OVER_FLOOR, PAGED_OVER_OURS = "ours ÷ best peer", "ours ÷ read only", "paged ÷ contiguous"
OVER_UNCLUSTERED = "ours ÷ no clusters"
_AT_THE_FLOOR = 1.02


def tabulate(rows):
    table = Table("Decode", "µs per call", list(rows.values()))
    at_floor = [row for row in table.rows if _best_peer_is_at_the_floor(row)]
    large = {case: row for case, row in rows.items() if case.kv_bytes >= LARGE_BYTES}
    table.require(OVER_BEST, most=1.0, among=[row for row in table.rows if row not in at_floor])
    table.require(OVER_BEST, most=_AT_THE_FLOOR, among=at_floor)
    table.require(OVER_FLOOR, most=1.10, among=rows_where(large, lambda case: not case.v_in_k))
    table.require(OVER_FLOOR, most=1.25, among=rows_where(large, lambda case: case.v_in_k))
    table.require(PAGED_OVER_OURS, most=1.10)
    table.require(OVER_UNCLUSTERED, most=MOST_OVER_UNCLUSTERED)
    return [table]


def _best_peer_is_at_the_floor(row):
    return row.values.get(row.best(PEERS, min), float("inf")) <= _AT_THE_FLOOR * row.values.get(FLOOR, 0)


def measure(rig, case):
    row, fattn = Row(case.name), rig.kernel()
    q = rig.random(case.batch, case.queries, case.heads, case.qk_size)
    # Heads before keys, which is the peers' own layout.
    shape = (1 if case.v_in_k else 2, case.batch, case.kv_heads, case.keys, case.qk_size)
    buffers = [rig.random(*shape) for _ in range(max(2, round(case.all_buffers_bytes / case.kv_bytes)))]
    table = torch.randperm(case.batch * case.keys // PAGE_SIZE, device=rig.device).view(case.batch, -1).int()

    def plain(buffer):
        return buffer[0].transpose(1, 2), buffer[-1].transpose(1, 2)[..., : case.v_size]

    def pages(buffer):
        k, v = (buffer[i].view(-1, PAGE_SIZE, case.kv_heads, case.qk_size) for i in (0, -1))
        return k, v[..., : case.v_size]

    expected = Expected(q, *plain(buffers[0]))
    gathered = Expected(q, *(x[table].flatten(1, 2) for x in pages(buffers[0])))
    contenders = {
        OURS: (fattn, plain, expected),
        UNCLUSTERED: (without_clusters(rig), plain, expected),
        PAGED: (partial(fattn, block_table=table), pages, gathered),
        **{name: (peer, plain, expected) for name, peer in PEERS.items()},
    }
    replays = {}
    for name, (attend, layout, right) in contenders.items():
        calls = [partial(attend, q, *layout(buffer)) for buffer in buffers]
        if admit(rig, row, name, calls[0], right):
            replays[name] = rig.graphed(name, partial(call_each, calls))
    if rig.allows(row, FLOOR):
        with rig.running(FLOOR):
            reader = rig.reader()
            reader.check()
        replays[FLOOR] = rig.graphed(FLOOR, partial(call_each, [partial(reader, each) for each in buffers]))
    row.values = {name: 1e6 * seconds / len(buffers) for name, seconds in rig.seconds(replays).items()}
    row.compare(OVER_BEST, OURS, row.best(PEERS, min))
    row.compare(OVER_FLOOR, OURS, FLOOR)
    row.compare(PAGED_OVER_OURS, PAGED, OURS)
    row.compare(OVER_UNCLUSTERED, OURS, UNCLUSTERED)
    return row


def without_clusters(rig):
    """The same splits, all of them merged by a second launch."""
    fattn = rig.kernel()
    fattn.override(cluster=1)
    return fattn


def call_each(calls):
    for call in calls:
        call()
