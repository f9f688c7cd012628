"""Attention over keys that are sharded across the ranks of torch.distributed.

torchrun --nproc-per-node 4 examples/sharded.py

Each rank attends to its own keys. The ranks then exchange their outputs and log-sum-exps, which are as small
as the queries, and `merge` joins them. That takes a GPU for each rank, and uses NCCL. With no GPUs,
PTXWHEEL_DEVICE=cpu runs the same kernels on the CPU device, and uses gloo.
"""

import argparse
import os

import torch
import torch.distributed as distributed

import ptxwheel.torch

BATCH, QUERIES, HEADS, KV_HEADS, HEAD_SIZE = 2, 4, 8, 2, 64
TOLERANCE = 4 * torch.finfo(torch.float16).eps  # of the largest output; each part is rounded to fp16


def gathered(tensor: torch.Tensor) -> list[torch.Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, tensor)
    return parts


def sharded_attention(q, k, v, start: int, total: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Causal attention for the last queries of `total` tokens. This rank has the keys from `start` on."""
    # The kernels align the last query with this shard's last key. It really comes `later` keys after that.
    later = total - start - k.shape[1]
    out, lse = ptxwheel.torch.attention(q, k, v, window=(-1, later), return_lse=True)
    # A row that sees none of a shard has a log-sum-exp of -inf there, and merge leaves that part out.
    return ptxwheel.torch.merge(gathered(out), gathered(lse))


def compare(lengths: list[int], device: torch.device) -> bool:
    """Whether sharding the keys into these lengths gives the unsharded result on this rank."""
    rank, total = distributed.get_rank(), sum(lengths)
    # Every rank makes all of the keys, so that it can check its result. A real program holds only its own.
    torch.manual_seed(0)
    q = torch.randn(BATCH, QUERIES, HEADS, HEAD_SIZE).to(device, torch.float16)
    k, v = torch.randn(2, BATCH, total, KV_HEADS, HEAD_SIZE).to(device, torch.float16)
    start = sum(lengths[:rank])
    mine = slice(start, start + lengths[rank])

    out, lse = sharded_attention(q, k[:, mine], v[:, mine], start, total)
    whole_out, whole_lse = ptxwheel.torch.attention(q, k, v, causal=True, return_lse=True)
    error = ((out - whole_out).abs().max() / whole_out.abs().max()).item()
    agrees = error <= TOLERANCE and torch.allclose(lse, whole_lse, atol=1e-4)
    verdict = "matches" if agrees else "DIFFERS FROM"
    print(f"Rank {rank}, with {lengths[rank]} of {total} keys, {verdict} the unsharded result ({error:.1e}).")
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keys", type=int, default=1000, help="how many there are in all")
    keys = parser.parse_args().keys
    if keys < QUERIES:
        parser.error(f"--keys must be at least {QUERIES}, the number of queries")
    if "RANK" not in os.environ:
        parser.exit(1, "Start this example with: torchrun --nproc-per-node 2 examples/sharded.py\n")
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    if os.environ.get("PTXWHEEL_DEVICE") == "cpu":
        device, backend = torch.device("cpu"), "gloo"
    elif local_rank < torch.cuda.device_count():
        device, backend = torch.device("cuda", local_rank), "nccl"
        torch.cuda.set_device(device)
    else:
        parser.exit(1, "This example needs a GPU for each rank, or PTXWHEEL_DEVICE=cpu for the CPU device.\n")

    distributed.init_process_group(backend)
    ranks = distributed.get_world_size()
    # The second time, the last rank's shard is empty, as when a cache has not yet filled up to it.
    results = []
    for used in (ranks, max(ranks - 1, 1)):
        lengths = [len(range(rank, keys, used)) if rank < used else 0 for rank in range(ranks)]
        results.append(compare(lengths, device))
    distributed.destroy_process_group()
    parser.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
