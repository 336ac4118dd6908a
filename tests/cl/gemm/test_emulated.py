"""The dot-product variant, on devices that lack the instruction: everything but that one function is real."""

import dataclasses

import numpy as np
import pytest
from truth import assert_equal, random_qarray, steps

import qarray as qa
from qarray.cl.codegen import writer
from qarray.cl.gemm.family import GEMM

EMULATION = """
#undef dot_4x8packed_us_int
#undef dot_4x8packed_su_int
#define dot_4x8packed_us_int(u, s) emulated_dot(u, s)
#define dot_4x8packed_su_int(s, u) emulated_dot(u, s)
INLINE int emulated_dot(uint u, uint s) {
    int sum = 0;
    for (int shift = 0; shift < 32; shift += 8) sum += (uchar)(u >> shift) * (char)(s >> shift);
    return sum;
}
"""
PLACE = [variant.name for variant in GEMM.variants].index("dot")
DOT = GEMM.variants[PLACE]
EMULATED = dataclasses.replace(DOT, files=("emulation", *DOT.files), needs=frozenset())


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8")])
def test_dot(opencl, monkeypatch, request, left, right):
    read = writer.kernel_file
    monkeypatch.setattr(writer, "kernel_file", lambda name: EMULATION if name == "emulation" else read(name))
    GEMM.variants[PLACE] = EMULATED
    request.addfinalizer(lambda: GEMM.variants.__setitem__(PLACE, DOT))
    rng = np.random.default_rng(0)
    for m, k, n in [(57, 301, 83), (9, 64, 300)]:
        a, b = random_qarray(rng, left, (m, k)), random_qarray(rng, right, (k, n))
        with qa.options(variant="dot"), qa.trace() as ran:
            assert_equal((a @ b).codes, steps(a) @ steps(b))
        assert ran.events[-1].variant == "dot"
