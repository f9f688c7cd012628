"""The work that our kernels do, beside flash-attn-4's, counted with no GPU.

It needs g++ and `pip install --pre flash-attn-4 torch triton nvidia-cuda-nvdisasm nvidia-cuda-nvcc-cu12`.

Both sides run on the CPU device, and their results are checked. Each figure is a count, shown as ours / the
peer's = their ratio. docs/performance.md says what each one counts.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.attention.machine_code import read_cubin
from benchmarks.measuring import report
from ptxwheel import KernelFault, UnsupportedError, cpu, load_kernel
from ptxwheel.devices.cpu import EmulatedDevice
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.planning.backward_tile_choice import available_tiles
from ptxwheel.targets import Target
from tests.support.fake_driver import find_ptxas
from tests.support.flash_attn_4 import Case, recorded
from tests.support.gradient_reference import assert_right_gradients
from tests.support.reference import assert_right, reference

ARCHS, HEAD_DIMS, PASSES, MASKS = (
    ("8.0", "9.0", "10.0"),
    (64, 128, 256),
    ("forward", "backward"),
    ("full", "causal"),
)
MOST_RATIO = 1.05
RATIOS = {
    "instructions": "Warp instructions",
    "bytes_read": "Bytes read",
    "bytes_written": "Bytes written",
    "bank_conflicts": "Bank conflicts",
    "registers": "Registers",
    "main_loop": "Main loop",
}
WAITS = "mbarrier.try_wait", "mbarrier.test_wait"


class Work(NamedTuple):
    instructions: int
    bytes_read: int
    bytes_written: int
    bank_conflicts: int
    registers: int
    """Of the kernel that has the main loop."""
    main_loop: float
    """Machine instructions for each score that a lane holds."""
    spilt_bytes: int
    by_opcode: dict[str, int]
    loop_listing: list[str]


def inputs_of(case):
    random = np.random.default_rng(0)
    names = ("q", "k", "v", "d_out") if case.backward else ("q", "k", "v")
    inputs = {name: random.standard_normal(case.arrays()[name][0]).astype(case.dtype) for name in names}
    if case.backward:
        out, lse = reference(inputs["q"], inputs["k"], inputs["v"], causal=case.causal)
        inputs |= {"out": out.astype(case.dtype), "lse": lse.astype(np.float32)}
    return inputs


def check(case, inputs, results):
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    if case.backward:
        assert_right_gradients(results, inputs["d_out"], q, k, v, causal=case.causal)
    else:
        assert_right(*results, q, k, v, causal=case.causal)


def without_polling(by_line):
    """How often a wait is tried depends on scheduling, so neither side's waits and their branches count."""
    waits = {(line.kernel, line.number) for line in by_line if line.opcode.startswith(WAITS)}
    by_opcode = Counter()
    for line, count in by_line.items():
        follows_wait = any((line.kernel, line.number - back) in waits for back in range(3))
        if not (follows_wait and line.opcode.startswith((*WAITS, "bra"))):
            by_opcode[line.opcode] += count
    return by_opcode


def work_of(case, counts, cubins):
    launched = {line.kernel for line in counts.instructions_by_line}
    kernels = [code for path in cubins for symbol, code in read_cubin(path).items() if symbol in launched]
    main = max(
        (each for each in kernels if each.main_loop), key=lambda each: len(each.main_loop.instructions)
    )
    by_opcode = without_polling(counts.instructions_by_line)
    return Work(
        instructions=by_opcode.total(),
        bytes_read=counts.global_bytes_read,
        bytes_written=counts.global_bytes_written,
        bank_conflicts=counts.bank_conflicts,
        registers=main.registers,
        main_loop=main.main_loop.cost * (2 if case.backward else 1),
        spilt_bytes=sum(each.spilt_bytes for each in kernels),
        by_opcode=by_opcode,
        loop_listing=main.main_loop.instructions,
    )


def peer_work(case, inputs, folder, recount):
    recording = recorded(case, folder)
    kept = recording.folder / "work.json"
    if recount or not kept.exists():
        with cpu.counting() as counts:
            results = recording.run(**inputs)
        check(
            case,
            inputs,
            [results[name] for name in (("dq", "dk", "dv") if case.backward else ("out", "lse"))],
        )
        kept.write_text(json.dumps(work_of(case, counts, recording.folder.glob("*.cubin"))._asdict()))
    return Work(**json.loads(kept.read_text()))


def own_work(case, inputs):
    fattn = load_kernel("fattn", device="cpu", arch=case.arch)
    if fattn.addons:
        fattn.override(family="tcgen05")  # as after `ptxwheel tune`
    if case.backward:  # so few heads would otherwise be split to fill the GPU, as below
        described = fattn.planner.exports, fattn.properties, Features(case.dtype)
        fattn.override(module=available_tiles(*described, case.head_dim, case.head_dim)[0].module, splits=1)
    spy = mock.patch.object(EmulatedDevice, "program", autospec=True, side_effect=EmulatedDevice.program)
    with cpu.counting() as counts, spy as loads:
        if case.backward:
            arrays = (inputs[name] for name in ("d_out", "q", "k", "v", "out", "lse"))
            results = fattn.backward(*arrays, causal=case.causal)
        else:  # so few heads would otherwise be split to fill the GPU
            results = fattn(*inputs.values(), causal=case.causal, return_lse=True, num_splits=1)
    check(case, inputs, results)
    with tempfile.TemporaryDirectory() as folder:
        sources = [call.args[1] for call in loads.call_args_list]
        cubins = [assemble(fattn, each, Path(folder, str(index))) for index, each in enumerate(sources)]
        return work_of(case, counts, cubins)


def assemble(fattn, source, path):
    path.with_suffix(".ptx").write_text(source.text())
    machine = Target(*fattn.properties.arch.capability, source.target.suffix)
    subprocess.run([find_ptxas(), f"-arch={machine.sm}", path.with_suffix(".ptx"), "-o", path], check=True)
    return path


def cell(own, peer):
    def short(count):
        return (
            f"{count / 1e6:.2f}M"
            if count >= 1e6
            else f"{count / 1e3:.0f}k"
            if count >= 1e4
            else f"{count:.4g}"
        )

    return f"{short(own)} / {short(peer)}" + (f" = {own / peer:.2f}" if peer else "")


def print_details(own, peer):
    def by_machine_opcode(work):
        opcodes = Counter(each.split()[each.startswith("@")].partition(".")[0] for each in work.loop_listing)
        return {name: count * work.main_loop / opcodes.total() for name, count in opcodes.items()}

    for title, ours, theirs in (
        ("PTX instructions", own.by_opcode, peer.by_opcode),
        ("The main loop, for each score", by_machine_opcode(own), by_machine_opcode(peer)),
    ):
        print(f"{'ours':>12} {'the peer':>12}  {title}")
        for name in sorted({*ours, *theirs}, key=lambda name: -ours.get(name, 0) - theirs.get(name, 0))[:40]:
            print(f"{round(ours.get(name, 0), 3):12,} {round(theirs.get(name, 0), 3):12,}  {name}")


def chosen_cases(options):
    for arch, name, head_dim, mask in itertools.product(
        options.arch, options.passes, options.head_dim, options.mask
    ):
        if (arch, name) != ("8.0", "backward"):  # it has none
            yield Case(arch, head_dim, mask == "causal", name == "backward", options.length, options.heads)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--arch", nargs="+", choices=ARCHS, default=ARCHS)
    parser.add_argument("--pass", dest="passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument("--head-dim", nargs="+", type=int, choices=HEAD_DIMS, default=HEAD_DIMS)
    parser.add_argument("--mask", nargs="+", choices=MASKS, default=MASKS)
    parser.add_argument("--length", type=int, default=1536)
    parser.add_argument("--heads", type=int, default=1)
    parser.add_argument(
        "--keep", type=Path, default="build/flash-attn-4", help="for the peer's code and counts"
    )
    parser.add_argument(
        "--recount", action="store_true", help="run the peer again, even if its counts are kept"
    )
    parser.add_argument("--details", action="store_true", help="also compare by opcode")
    options = parser.parse_args()
    if min(options.length, options.heads) < 1:
        parser.error("--length and --heads must be at least 1")
    if not any(chosen_cases(options)):
        parser.error("flash-attn-4 has no backward pass for 8.0, so there is nothing to compare")
    return options


def main():
    options, missed = parse_options(), {name: [] for name in (*RATIOS, "spills", "peer")}
    print(f"| Case | {' | '.join(RATIOS.values())} | Spilt bytes |\n{'|---' * (len(RATIOS) + 2)}|")
    for case in chosen_cases(options):
        label = f"{case.arch} {PASSES[case.backward]} {case.head_dim} {MASKS[case.causal]}"
        inputs = inputs_of(case)
        try:
            peer = peer_work(case, inputs, options.keep, options.recount)
        except (UnsupportedError, KernelFault) as error:
            print(f"{label}: {error}", file=sys.stderr)
            missed["peer"].append(label)
            continue
        own = own_work(case, inputs)
        cells = [cell(getattr(own, name), getattr(peer, name)) for name in RATIOS]
        print(f"| {label} | {' | '.join(cells)} | {own.spilt_bytes} / {peer.spilt_bytes} |", flush=True)
        for name in RATIOS:
            missed[name] += [label] * (getattr(own, name) > MOST_RATIO * getattr(peer, name))
        missed["spills"] += [label] * bool(own.spilt_bytes)
        if options.details:
            print_details(own, peer)
    claims = {name: f"{title}: at most {MOST_RATIO} times the peer's" for name, title in RATIOS.items()}
    claims |= {"spills": "No spills", "peer": "The CPU device runs the peer"}
    return report({
        claims[name] + (f" (not {', '.join(labels)})" if labels else ""): not labels
        for name, labels in missed.items()
    })  # fmt: skip


if __name__ == "__main__":
    sys.exit(main())
