import pytest
import torch
from torch import nn

import yolo_cuda as yc
from tests.models.support import ZOO_WEIGHTS, as_batch, refusal

SPEC = yc.HeadSpec([[(20, 20), (30, 12)], [(8, 8)]], [16, 8], num_classes=2)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.Dropout(), nn.GELU())
        self.coarse, self.fine = nn.Conv2d(8, 14, 2, 2), nn.Conv2d(8, 7, 1)

    def forward(self, images):
        features = self.stem(images)
        features = features.view(len(images), -1).view(features.shape)  # fails in channels_last
        fine = self.fine(features)
        return self.coarse(features), fine.unflatten(1, (1, 7)).permute(0, 1, 3, 4, 2)


@pytest.fixture
def module():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return TwoHeads()


def test_a_module_gives_its_own_heads_post_processed(module, photo, real_device):
    detector = yc.Detector(module, 96, 0.1, device=real_device, spec=SPEC, names=["a", "b"])
    (result,) = detector(photo)
    assert module.training
    assert next(module.parameters()).is_cpu
    with torch.no_grad():
        (rows,) = yc.reference.postprocess(module.eval()(as_batch(photo).contiguous()), SPEC, 0.1).to_list()
    assert (result.names, len(result)) == (["a", "b"], pytest.approx(len(rows), rel=0.1))
    torch.testing.assert_close(result.scores[:5], rows[:5, 4], rtol=0, atol=2e-3)
    if real_device.type == "cpu":
        torch.testing.assert_close(result.boxes, rows[:, :4].clamp(torch.zeros(4), torch.tensor([96.0, 64, 96, 64])))


def test_a_module_may_carry_its_description(module):
    module.spec, module.names, module.input_size = SPEC, ["a", "b"], (32, 64)
    detector = yc.Detector(module, device="cpu")
    assert (detector.names, detector.size) == (["a", "b"], (32, 64))


def test_a_module_that_overflows_is_redone(module, photo):
    module.stem[0].weight.data *= 1e6
    module.stem[1].running_var *= 1e12
    half, single = (yc.Detector(module, 96, 0.1, device="cpu", spec=SPEC, precision=each) for each in ("float16", None))
    assert len(single(photo)[0]) > 0
    assert half(photo)[0].boxes.equal(single(photo)[0].boxes)


def test_a_wrong_description_is_refused(module, photo):
    with pytest.raises(TypeError, match="needs spec"):
        yc.Detector(module)
    assert "3 names, but the model has 2" in refusal(yc.Detector, module, spec=SPEC, names=["a", "b", "c"])
    assert "not a multiple of 16" in refusal(yc.Detector, module, 40, spec=SPEC)
    assert "describes its heads itself" in refusal(yc.Detector, ZOO_WEIGHTS, spec=SPEC)
    swapped = yc.Detector(module, 96, device="cpu", spec=yc.HeadSpec(SPEC.anchors, [8, 16], 2))
    assert "grids [(4, 6), (8, 12)], not those of strides [8, 16]" in refusal(swapped, photo)
    assert "must return its raw heads" in refusal(yc.Detector(nn.Flatten(), 96, device="cpu", spec=SPEC), photo)
