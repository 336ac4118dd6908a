"""Chains of small launches as one launch, on NVIDIA's GPUs."""

import numpy as np
import pytest
from conftest import OPENCL, only_on
from truth import F32

import qarray as qa
from qarray import _devices
from qarray.cl.runtime import chain, persistent, ptx

KERNEL = b"""
.version 8.0
.target sm_90, texmode_independent
.address_size 64
.entry k(.param .u64 k_param_0, .param .align 8 .b8 k_param_1[24], .param .u64 .ptr .global .align 4 k_param_2)
{
    .reg .b32 %r<4>;
    .reg .b64 %rd<4>;
    .shared .align 4 .b8 k_$_held[20];
    ld.param.u64 %rd1, [k_param_1+16];
    ld.param.u64 %rd2, [k_param_2];
    mov.u32 %r1, %ctaid.x;
    mov.u64 %rd3, k_$_held;
    ld.global.nc.u32 %r2, [%rd2];
    bar.sync 0;
    ret;
}
.metadata_section {
.metadata 0 {
"cl_kernel_attributes"
}
}
"""


def test_a_member_keeps_nothing_of_its_own_launch():
    code, _, starts, local_bytes = ptx.member(KERNEL, 128)
    assert (starts, local_bytes) == ((0, 2, 6, 8), 32)
    assert [line.strip() for line in code.splitlines() if line.strip()] == [
        ".reg .b32 %r<4>;" + "".join(f"mov.b32 %r{i}, 0;" for i in range(4)),
        ".reg .b64 %rd<4>;" + "".join(f"mov.b64 %rd{i}, 0;" for i in range(4)),
        "ld.shared.u64 %rd1, [member_words+32];",
        "ld.shared.u64 %rd2, [member_words+48];",
        "mov.u32 %r1, member_group;",
        "add.u64 %rd3, member_pool64, 0;",
        "ld.global.u32 %r2, [%rd2];",
        "bar.sync 1, 128;",
        "bra member_end;",
    ]


@pytest.mark.parametrize("line", [b"mov.u32 %r1, %nctaid.x;", b"exit;", b"bar.sync 2, 64;", b"call.uni f, ();"])
def test_a_kernel_with_anything_unknown_is_no_member(line):
    assert ptx.member(KERNEL.replace(b"ret;", line), 128) is None


@pytest.fixture(params=[device for device in OPENCL if "mma" in _devices.named(device).features])
def launched(request, monkeypatch):
    """Has the kernels of each replay's launches. A chain is merged from its second replay on."""
    found, bind = [], chain.Queued.bind
    monkeypatch.setattr(persistent, "HOT", 0)

    def noted(self, *args):
        _devices.named(request.param).programs.wait()
        found.append([link.kernel.function_name for link in self.links])
        return bind(self, *args)

    monkeypatch.setattr(chain.Queued, "bind", noted)
    for _ in only_on(request.param, None, request):
        yield found


def layers(x, weights, gain):
    for first, second in weights:
        h = qa.nn.rms_norm(x, x.shape[-1])
        x = x + np.tanh(h @ first.T) * (h @ second.T) * gain
    return x


@pytest.mark.parametrize(("count", "groups"), [(3, 2), (80, 2), (3, 40), (3, 0)])
def test_layers_give_the_same_bits(launched, monkeypatch, count, groups):
    """Also with more pointers than one launch takes, with more groups than can run at once, and with only one."""
    rng, start = np.random.default_rng(0), persistent.Merger.__init__

    def resized(self, links, units):
        start(self, links, units)
        self._groups = max(groups * units, 1)

    monkeypatch.setattr(persistent.Merger, "__init__", resized)
    weights = [[qa.quantize(rng.normal(size=(1024, 1024)) / 32, "q5_0") for _ in "ab"] for _ in range(count)]
    compiled, x = qa.compile(layers, strict=True), rng.normal(size=(1, 1024)).astype(F32)
    apart = compiled(x, weights, F32(0.1))
    assert len(launched[-1]) == 3 * count
    for _ in range(20):
        assert np.array_equal(compiled(x, weights, F32(0.1)), apart)
    assert set(launched[-1]) == {"persistent"} and len(launched[-1]) <= 1 + count // 20
    floats = [[w.dequantize() for w in pair] for pair in weights[::-1]]
    for gain in F32([0.05, -0.1]):
        x = truth = rng.normal(size=(1, 1024)).astype(F32)
        for first, second in floats:
            h = truth / np.sqrt(np.mean(truth.astype(float) ** 2))
            truth = truth + np.tanh(h @ first.T) * (h @ second.T) * gain
        np.testing.assert_allclose(compiled(x, weights[::-1], gain), truth, rtol=0, atol=1e-4)
    assert launched[-1][0] == "persistent"


def test_a_stencil_reads_what_the_step_before_wrote(launched):
    def smoothed(a, b):
        for _ in range(30):
            b[1:-1, 1:-1] = (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] - a[1:-1, 2:]) * F32(0.5)
            a, b = b, a
        return a.max()

    plain = np.random.default_rng(0).normal(size=(2, 301, 403)).astype(F32)
    held, compiled = [qa.quantize(x, "float32") for x in plain], qa.compile(smoothed, strict=True)
    for _ in range(5):
        assert compiled(*held) == smoothed(*plain)
    assert np.array_equal(held, plain)
    assert launched[-1] == ["persistent"]
