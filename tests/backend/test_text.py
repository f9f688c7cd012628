"""Sources in the encodings that editors use."""

import pytest

from ptxwheel_build.config.text import decode
from tests.support.projects import CHECKOUT, SAXPY, assert_mentions, stored, storing

WESTERN = ["café", "Jörg Müller", "señor", "µs", "±1", "°C", "ação", "größer", "é\\n", "“x”"]
LONG = (CHECKOUT / "kernels/fattn/common/mask.cuh").read_text("utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("around", ["", SAXPY, LONG], ids=["alone", "short", "long"])
def test_unicode_is_never_misread(encoding, around):
    for word in [*WESTERN, "", "能", "Σx²/√n", "──┐", "🙂", "Ã©", "coding: cp1252 é"]:
        for text in (around + word, f'{around}const char* s = "{word}";\n'):
            assert decode(text.encode(encoding), "k.cu") == text


@pytest.mark.parametrize(
    ("encoding", "code"),
    [
        ("cp1251", '#define N sizeof("ядро")'),
        ("cp1252", "#define N L'é'"),
        ("shift_jis", '#define N sizeof("一覧表")'),
        ("cp1252", '#include "größe.h"'),
    ],
)
def test_a_letter_that_would_be_a_guess_is_refused_outside_comments(sample, encoding, code):
    sample.write({"kernels/k/a.h": code.encode(encoding), "kernels/k/größe.h": "#define N 1"})
    assert_mentions(sample.kernel('#include "a.h"\n' + storing("N")).error(), "k/a.h", "as UTF-8")


def test_nor_may_it_be_in_a_define(sample):
    sample.kernel(storing("sizeof(S)"), """defines.S = '"é"'""".encode("cp1252"))
    assert_mentions(sample.error(), "k/kernel.toml", "as UTF-8")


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
    source = '#include "a.h"\n' + storing('sizeof("°C")')
    assert decode(b"", "empty.h") == ""
    assert (
        stored(sample.kernel(source.encode()).write({"kernels/k/a.h": "// °C".encode("cp1252")}).bundle())
        == 4
    )
