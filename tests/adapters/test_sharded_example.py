"""examples/sharded.py, in processes that meet on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded.py"


def run_ranks(count, *arguments):
    """What each rank printed, once all of them have succeeded."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, EXAMPLE, *arguments],
            env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(count)
    ]
    try:
        outputs = [each.communicate(timeout=300)[0] for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == [0] * count, "\n".join(outputs)
    return outputs


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface has another name")
def test_the_shards_merge_into_the_unsharded_result(device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        (output,) = run_ranks(1)  # NCCL allows one rank on each GPU
        assert output.count("matches the unsharded result") == 2
        return
    # With five keys for four queries, the first query sees nothing of the second shard.
    outputs = run_ranks(2, "--keys", "5" if device == "cpu" else "1000")
    assert [output.count("matches the unsharded result") for output in outputs] == [2, 2]
    assert "with 0 of" in outputs[1]
