"""The GPU simulator itself: right kernels match torch, and planted faults are reported."""

import pytest
import torch

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
pytestmark = [pytest.mark.full, pytest.mark.usefixtures("simulator")]


@triton.jit
def softmax(x, out, width, BLOCK: tl.constexpr):
    cell = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * width + cell, cell < width, float("-inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * width + cell, weights / tl.sum(weights), cell < width)


@triton.jit
def integers(x, out, by, BLOCK: tl.constexpr):
    values = tl.load(x + tl.arange(0, BLOCK))
    tl.store(out + tl.arange(0, BLOCK), tl.cumsum((values // by) ^ (values % by) ^ (values >> 3)))


@triton.jit
def transpose(x, out, BLOCK: tl.constexpr):
    cell = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + cell, tl.trans(tl.load(x + cell)))


@triton.jit
def copy(x, out, skip, stride, ALIGNED: tl.constexpr):
    cell = skip + tl.arange(0, 128)
    if ALIGNED:
        cell = tl.multiple_of(cell, 16)
    tl.store(out + tl.program_id(0) * stride + tl.arange(0, 128), tl.load(x + cell) + tl.program_id(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_floats(dtype):
    x = torch.randn(7, 1000).to(dtype)
    softmax[(7,)](x, out := torch.empty_like(x), 1000, 1024)
    torch.testing.assert_close(out, x.softmax(1))
    square = torch.randn(64, 64).to(dtype)
    transpose[(1,)](square, out := torch.empty_like(square), 64)
    assert torch.equal(out, square.t())


def test_integers():
    x = torch.randint(-(2**40), 2**40, (256,)) >> torch.randint(40, (256,))
    integers[(1,)](x, out := torch.empty_like(x), 77, 256)
    assert torch.equal(out, (x.div(77, rounding_mode="trunc") ^ x.fmod(77) ^ (x >> 3)).cumsum(0))


def test_counts(simulator):
    x, out = torch.randn(256), torch.empty(256)
    simulator.take_counts()
    copy[(2,)](x, out, 0, 128, False, num_warps=1)
    counts = simulator.take_counts()["copy"]
    assert (counts["launches"], counts["programs"]) == (1, 2)
    assert counts["loaded_sectors"] == counts["stored_sectors"] == out.nbytes // 32
    assert simulator.take_counts() == {}


def test_planted_faults_are_reported(simulator):
    x, out = torch.randn(256), torch.empty(256)
    with pytest.raises(RuntimeError, match="read outside"):
        copy[(1,)](x, out, 129, 128, False)
    with pytest.raises(RuntimeError, match="write outside"):
        copy[(3,)](x, out, 0, 128, False)
    with pytest.raises(RuntimeError, match="misaligned"):
        copy[(1,)](x, out, 3, 128, True, num_warps=1)
    with pytest.raises(RuntimeError, match="race"):
        copy[(2,)](x, out, 0, 64, False)
    with pytest.raises(RuntimeError, match="race"):
        copy[(2,)](x, x, 0, 128, False)
    simulator.check_races(False)
    copy[(2,)](x, out, 0, 64, False)
