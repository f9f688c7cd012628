"""Sources in the encodings that editors use."""

import pytest

from ptxwheel_build.config.text import decode
from tests.backend.projects import CHECKOUT, SAXPY, stored, storing

WESTERN = ["café", "Jörg Müller", "señor", "µs", "±1", "°C", "ação", "größer", "é\\n", "“x”"]
LONG = (CHECKOUT / "kernels/fattn/common/mask.cuh").read_text("utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("around", ["", SAXPY, LONG], ids=["alone", "short", "long"])
def test_unicode_is_never_misread(encoding, around):
    for word in [*WESTERN, "", "能", "Σx²/√n", "──┐", "🙂", "Ã©", "coding: cp1252 é"]:
        for text in (around + word, f'{around}const char* s = "{word}";\n'):
            assert decode(text.encode(encoding), "k.cu") == text


@pytest.mark.parametrize("around", [SAXPY, LONG], ids=["short", "long"])
def test_windows_1252_in_a_literal(around):
    for word in WESTERN:
        text = f'{around}const char* s = "{word}";\n'
        assert decode(text.encode("cp1252"), "k.cu") == text


@pytest.mark.parametrize(
    ("encoding", "comment"),
    [
        *(("shift_jis", comment) for comment in ("能", "性能", "行列の積を計算する機能", "一覧表")),
        *[("gbk", "矩阵乘法"), ("gbk", "错誠"), ("big5", "成功"), ("cp949", "행렬 곱셈")],
        *[("cp1251", "Ђ ядро Ѓ"), ("cp1250", "příliš ťuk"), ("cp1252", "café")],
    ],
)
def test_a_comment_in_any_code_page_ends_with_its_line(encoding, comment):
    for around in ("", SAXPY, LONG):
        for end in ("\n", "\r\n"):
            text = f"{around}// {comment}\nint next;\n".replace("\n", end)
            lines = decode(text.encode(encoding), "k.cu").split("\n")
            assert lines[-2] == "int next;" and not lines[-3].endswith("\\")


def test_the_line_after_a_shift_jis_comment_is_code(sample):
    source = "#define N 1\n// 機能\n#undef N\n#ifndef N\n#define N \\\n2\n#endif\n" + storing("N")
    assert stored(sample.kernel(source.encode("shift_jis")).bundle()) == 2


def test_a_literal_reaches_the_compiler_as_utf_8(sample):
    source = '#include "empty.h"\n' + storing('sizeof("°C")')
    assert stored(sample.kernel(source.encode()).write({"kernels/k/empty.h": b""}).bundle()) == 4
