"""The tiles that are shortest of registers do not spill under any option, by the assembler's own report."""

import re
import subprocess

import pytest

from ptxwheel import load_kernel
from ptxwheel.fattn.check.features import Element, Features, ScoreForm
from ptxwheel.fattn.check.formats import Format, Row
from tests.support.fake_driver import find_ptxas

pytestmark = pytest.mark.slow

SCORING = Features("bfloat16", ScoreForm.CAPPED, alibi=True, lower_bound=True, paged=True)


def quantised(kind, size):
    return Features("bfloat16", quantised=(Row(kind, size), Row(kind, size)))


@pytest.mark.parametrize(
    ("arch", "module", "features"),
    [
        ("8.0", "prefill_bf16_128", SCORING._replace(strided=True)),
        ("8.0", "prefill_bf16_256", SCORING._replace(mask=Element.float32)),
        ("8.6", "prefill_bf16_64", SCORING),
        ("8.6", "prefill_bf16_128_keys32", SCORING._replace(mask=Element.bfloat16)),
        ("8.9", "prefill_bf16_64_keys64", SCORING._replace(mask=Element.float32)),
        ("12.0", "prefill_bf16_64", SCORING),
        ("12.0", "prefill_bf16_128_keys32", SCORING._replace(mask=Element.prepared)),
        ("9.0", "wgmma_bf16_64", SCORING),
        ("9.0", "wgmma_bf16_128", SCORING._replace(mask=Element.float32)),
        ("9.0", "wgmma_bf16_256", SCORING._replace(mask=Element.bool)),
        ("8.0", "prefill_bf16_128_keys32", SCORING._replace(mask=Element.sparse)),
        ("9.0", "wgmma_bf16_128", SCORING._replace(mask=Element.sparse)),
        ("9.0", "wgmma_bf16_64", Features("bfloat16", mask=Element.sparse)),
        ("9.0", "wgmma_bf16_64", SCORING._replace(dropout=True)),
        ("9.0", "wgmma_bf16_128", SCORING._replace(mask=Element.sparse, dropout=True)),
        ("9.0", "wgmma_f16_256", SCORING._replace(dtype="float16", mask=Element.float16, dropout=True)),
        ("7.5", "prefill_f16_256", SCORING._replace(dtype="float16")),
        ("7.5", "prefill_f16_256_keys16", SCORING._replace(dtype="float16", mask=Element.prepared)),
        ("8.0", "quantised_prefill_bf16_128", quantised(Format.q4_0, 128)),
        ("8.6", "quantised_prefill_bf16_128", quantised(Format.fp8, 128)),
        ("12.0", "quantised_prefill_bf16_128", quantised(Format.q8_0, 128)),
        ("12.0", "quantised_prefill_bf16_64", quantised(Format.q4_0, 64)),
        ("9.0", "quantised_decode_bf16_256", quantised(Format.q4_0, 256)),
        ("10.0", "quantised_decode_bf16_128", quantised(Format.q8_0, 128)._replace(paged=True)),
        ("10.0", "tcgen05_bf16_128_rows512", Features("bfloat16", lower_bound=True)),
        ("10.0", "tcgen05_f16_64", Features("float16", lower_bound=True)),
        ("10.0", "dropout_prefill_bf16_64", Features("bfloat16")),
        ("12.0", "dropout_prefill_bf16_128", Features("bfloat16")),
    ],
    ids=lambda value: value.mask.name if isinstance(value, Features) else value,
)
def test_options_cause_no_spill(tmp_path, monkeypatch, arch, module, features):
    monkeypatch.delenv("PTXWHEEL_TARGET", raising=False)
    fattn, source = load_kernel("fattn", arch=arch), tmp_path / "module.ptx"
    drops = {"DROPS": True} if features.dropout else {}
    source.write_text(fattn.ptx(module, **features.constants(), **drops))
    machine = "sm_" + str(fattn.addons.get(module, fattn.target)).replace(".", "")
    command = [find_ptxas(), "-v", f"-arch={machine}", source, "-o", tmp_path / "module.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0"]
    assert "serializ" not in report
