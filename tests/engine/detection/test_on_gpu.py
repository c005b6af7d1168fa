"""Precision, syncs and copies, which matter on a GPU."""

import pytest
import torch
from torch.backends import cudnn

import yolo_cuda as yc
from tests.engine.detection.test_detector import assert_same_results
from tests.models.support import as_batch
from yolo_cuda.models import Architecture, Network
from yolo_cuda.models.layers import Conv, Yolo


@pytest.fixture
def fragile():
    """Its activations overflow float16 on white, and not on dark photos. The heads are of an ordinary size."""
    layers = (
        Conv(4, 8, 8, 0, batch_norm=False),
        Conv(7, 1, 1, 0, batch_norm=False, activation="linear"),
        Yolo(((8, 8),)),
    )
    model = Network(Architecture(layers, 2, (16, 16))).requires_grad_(False)
    first, last = model.conv_block(0).conv, model.conv_block(1).conv
    first.weight.fill_(500), first.bias.zero_()
    last.weight.fill_(2**-14).mul_(torch.tensor([0, 0, 0, 0, 0.25, 0.25, -0.25]).view(-1, 1, 1, 1)), last.bias.zero_()
    return model


@pytest.fixture
def dark_and_white():
    return torch.tensor([60, 255], dtype=torch.uint8).view(2, 1, 1, 1).repeat(1, 3, 16, 16)


def test_an_overflow_of_float16_is_redone_in_float32(fragile, dark_and_white, real_device):
    half, single = (yc.Detector(fragile, device=real_device, precision=each) for each in ("float16", "float32"))
    (dark, white), expected = half(dark_and_white), single(dark_and_white)
    assert len(dark) == len(white) == 4
    assert white.scores.equal(expected[1].scores)
    assert dark.scores.equal(half(dark_and_white[0])[0].scores)
    assert not dark.scores.equal(expected[0].scores)


def test_run_batch_flags_an_overflow_and_to_list_mends_it(fragile, dark_and_white, real_device):
    images = dark_and_white.to(real_device, copy=True)
    found = yc.Detector(fragile, device=real_device, precision="float16").run_batch(images)
    expected = yc.Detector(fragile, device=real_device, precision="float32").run_batch(images).to_list()
    images.zero_()
    assert found.overflowed.tolist() == [False, True]
    dark, white = found.to_list()
    assert white.equal(expected[1])
    torch.testing.assert_close(dark, expected[0], rtol=0, atol=1e-2)


def test_a_batch_waits_for_the_gpu_once_whatever_its_shapes(zoo, photo, pretend_gpu):
    detector = yc.Detector(zoo, device="cuda")
    with pretend_gpu.counting() as counts:
        results = detector([photo, photo[:40], photo[:, :30], photo])
    assert (counts.syncs.total(), counts.event_waits.total()) == (1, 0)
    assert all(len(result) and result.boxes.is_cpu for result in results)


@pytest.mark.parametrize("precision", ["float16", "float32"])
@pytest.mark.parametrize("place", ["cpu", "cuda", "pin_memory"])
def test_run_batch_does_not_wait_and_its_input_may_be_refilled(zoo, photo, place, precision, quick_pretend_gpu):
    detector = yc.Detector(zoo, device="cuda", precision=precision)
    images = getattr(as_batch(photo[:32, :48]), place)()
    (expected,) = detector.run_batch(images.clone()).to_list()
    with quick_pretend_gpu.counting() as counts:
        found = detector.run_batch(images)
        assert (counts.syncs.total(), counts.event_waits.total()) == (0, 0)
        images.zero_()
        (rows,) = found.to_list()
    assert counts.syncs.total() == 1
    assert len(rows) > 0
    assert rows.equal(expected)


def test_float32_is_not_tf32(detector, zoo, photo, real_device, monkeypatch):
    seen, forward = [], Network.forward
    monkeypatch.setattr(Network, "forward", lambda *args: seen.append(cudnn.conv.fp32_precision) or forward(*args))
    assert_same_results(yc.Detector(zoo, device=real_device, precision="float32")(photo), detector(photo))
    assert (seen, cudnn.conv.fp32_precision) == (["ieee"] * 2, "tf32")


def test_a_detector_stays_on_its_models_gpu(zoo, photo, quick_pretend_gpu):
    detector = yc.Detector(zoo.to("cuda:1"))
    assert (detector.device, detector.dtype) == (torch.device("cuda", 1), torch.float16)
    assert detector.run_batch(as_batch(photo)).boxes.device == detector.device
