"""Random loads, stores and barriers, against a plain model of races, of unwritten memory and of values.

The core has several short cuts for accesses that repeat or that a barrier has settled, and each must agree.
"""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from ptxwheel import KernelFault, cpu
from tests.support.cpu_programs import aligned_copy, kernel_of, names

THREADS, AREA_WORDS, AREAS = 64, 512, 4
# An element for each thread, as (thread / divisor * step) % modulus.
OWN = [(1, 1, 64), (1, 2, 128), (1, 5, 64)]
SHARED_OUT = [(1, 0, 64), (4, 9, 128), (1, 1, 4), (16, 3, 128), (1, 1, 32)]


def random_program(chance):
    """Each step is a barrier, or (stores, words for each thread, area, pattern, repeats)."""
    favourites = [(chance.choice([1, 2, 4]), chance.choice(OWN)) for _ in range(AREAS)]
    for _ in range(chance.randint(3, 12)):
        area, stores = chance.randrange(AREAS), chance.random() < 0.4
        words, pattern = favourites[area]
        if chance.random() < (0.04 if stores else 0.6):
            words, pattern = chance.choice([1, 2, 4]), chance.choice(OWN + SHARED_OUT)
        yield (
            None
            if chance.random() < 0.3
            else (stores, words, area, pattern, 1 if stores else chance.choice([1, 7]))
        )


def text_of(program, space, hole):
    """Sums what each thread loads. Blocks have memory of their own, but for a global area 0."""
    text = "mov.u32 %r1, %ctaid.x; mad.lo.u32 %r2, %r1, 64, %t; mov.u32 %r3, 0;"
    for number in range(AREAS * AREA_WORDS // THREADS * (space == "shared")):
        text += f"mad.lo.u32 %r4, %t, 4, %s; setp.ne.u32 %p1, %t, {hole - number * THREADS};"
        text += f"@%p1 st.shared.u32 [%r4 + {4 * THREADS * number}], 0;"
    text += "bar.sync 0;\n"
    for number, step in enumerate(program):
        if not step:
            text += "bar.sync 0;\n"
            continue
        stores, words, area, (divisor, stride, modulus), repeats = step
        text += f"div.u32 %r4, %t, {divisor}; mul.lo.u32 %r4, %r4, {stride}; rem.u32 %r4, %r4, {modulus};"
        if space == "shared":
            text += f"mad.lo.u32 %r5, %r4, {4 * words}, %s;"
        else:
            text += f"mad.wide.u32 %d1, %r4, {4 * words}, %memory;"
            text += f"mad.wide.u32 %d1, %r1, {4 * AREAS * AREA_WORDS * bool(area)}, %d1;"
        address = f"[{'%r5' if space == 'shared' else '%d1'} + {4 * AREA_WORDS * area}]"
        kind = f"{space}{f'.v{words}' * (words > 1)}.u32"
        if stores:
            text += "".join(f"mad.lo.u32 %r{10 + n}, %r2, 4, {1000 * number + n + 1};" for n in range(words))
            text += f"st.{kind} {address}, {names(10, words)};\n"
        else:
            sums = "".join(f"add.u32 %r3, %r3, %r{10 + n};" for n in range(words))
            text += f"ld.{kind} {names(10, words)}, {address}; {sums}\n" * repeats
    return text + "mad.wide.u32 %d2, %r2, 4, %out; st.global.u32 [%d2], %r3;"


def outcome_of(program, space, hole, blocks):
    """The kind of fault, or else each thread's sum."""
    uses, memory, sums, phase, is_undefined = defaultdict(list), Counter(), [0] * blocks * THREADS, 0, False
    for number, step in enumerate(program):
        phase += not step
        for thread in range(blocks * THREADS * bool(step)):
            stores, words, area, (divisor, stride, modulus), repeats = step
            block, own = divmod(thread, THREADS)
            for n in range(words):
                word = area * AREA_WORDS + own // divisor * stride % modulus * words + n
                place = word, block * (space == "shared" or area > 0)
                for other, its_phase, it_stores in uses[place]:
                    if (
                        other != thread
                        and (stores or it_stores)
                        and (its_phase == phase or other // THREADS != block)
                    ):
                        return "race"
                uses[place].append((thread, phase, stores))
                if stores:
                    memory[place] = 4 * thread + 1000 * number + n + 1
                else:
                    sums[thread] += repeats * memory[place]
                    is_undefined |= space == "shared" and word == hole and not memory[place]
    return "uninitialised" if is_undefined else sums


@pytest.mark.parametrize(("space", "blocks"), [("shared", 1), ("global", 1), ("global", 2)])
def test_the_device_agrees_with_the_model(space, blocks):
    seen = Counter()
    for seed in range(150):
        chance = random.Random(seed)
        program, hole = (
            list(random_program(chance)),
            chance.randrange(AREAS) * AREA_WORDS + chance.randrange(100),
        )
        kernel = kernel_of(text_of(program, space, hole), ("memory", "out"), target="sm_80")
        memory, out = (
            aligned_copy(np.zeros(blocks * AREAS * AREA_WORDS, np.uint32)),
            np.zeros(blocks * THREADS, np.uint32),
        )
        try:
            with cpu.strict():  # where lanes that write one word race even if nothing reads it
                kernel(memory, out, grid=blocks, block=THREADS, shared=4 * AREAS * AREA_WORDS)
            found = out.tolist()
        except KernelFault as fault:
            found = fault.kind
        assert found == outcome_of(program, space, hole, blocks), (seed, program)
        seen[found if isinstance(found, str) else "right"] += 1
    assert len(seen) == 2 + (space == "shared") and min(seen.values()) >= 10, seen
