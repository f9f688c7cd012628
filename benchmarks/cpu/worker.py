"""Times one attention call on one core, on the CPU device or on the release's g++ harness. Prints JSON."""

import json
import os
import resource
import sys
import time

import numpy as np

HEAD_SIZE = 128
MULTIPROCESSORS = 3


def on_the_device(target):
    from ptxwheel import load_kernel

    settings = {"TARGET": target, "CPU_THREADS": "1", "CPU_MULTIPROCESSORS": str(MULTIPROCESSORS)}
    os.environ.update({f"PTXWHEEL_{name}": value for name, value in settings.items()})
    return load_kernel("fattn", device="cpu", arch=target)


def on_the_harness(target):
    import pytest

    sys.path.insert(0, os.path.dirname(os.environ["PYTHONPATH"].split(os.pathsep)[0]))
    from tests.harness import attention, host_attention

    every = attention.modules_for  # g++ takes seconds for each, so leave out the other head sizes
    attention.modules_for = lambda *arguments: [
        spec
        for spec in every(*arguments)
        if spec.name in ("merge", "simt_128") or spec.name.endswith("_f16_128")
    ]
    return host_attention(pytest.MonkeyPatch(), target, multiprocessors=MULTIPROCESSORS)


def main(machine, target, heads, length):
    fattn = {"device": on_the_device, "harness": on_the_harness}[machine](target)
    heads, length = int(heads), int(length)
    one = np.random.default_rng(0).standard_normal((3, 1, length, 1, HEAD_SIZE)).astype(np.float16)
    scores = one[0, 0, :, 0].astype(float) @ one[1, 0, :, 0].astype(float).T * HEAD_SIZE**-0.5
    expected = np.exp(scores) @ one[2, 0, :, 0].astype(float) / np.exp(scores).sum(1, keepdims=True)
    np.testing.assert_allclose(fattn(*one, num_splits=1)[0, :, 0], expected, atol=2e-3)

    arrays = one.repeat(heads, 3)
    out, seconds = np.ones_like(arrays[0]), []
    for _ in range(5):
        started = time.thread_time()
        fattn(*arrays, out=out, num_splits=1)
        seconds.append(time.thread_time() - started)
    beyond_arrays = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - arrays.nbytes - out.nbytes
    operations = 4 * heads * length**2 * HEAD_SIZE
    print(
        json.dumps(
            {"seconds": min(seconds), "gflops": operations / min(seconds) / 1e9, "bytes": beyond_arrays}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
