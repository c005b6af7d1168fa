import numpy as np
import pytest
import torch

import yolo_cuda as yc
from tests.cases import make_heads, make_targets, small_spec


def test_worked_example():
    spec = yc.HeadSpec.yolov3(3)
    targets = yc.targets_from_boxes([[], np.array([[241, 193, 275, 249, 2]])], image_size=(416, 416))
    labels = yc.encode_labels(targets, spec, 2, (416, 416))
    assert [dense[..., 4].nonzero().tolist() for dense in labels] == [[], [[1, 13, 16, 0]], []]
    torch.testing.assert_close(labels[1][1, 13, 16, 0], torch.tensor([258.0, 221, 34, 56, 1, 0, 0, 1]))


def test_boxes_in_a_non_square_image():
    targets = yc.targets_from_boxes(torch.tensor([[[0, 0, 50, 25, 1]]]), image_size=(100, 200))
    assert targets.tolist() == [[0, 1, 0.125, 0.125, 0.25, 0.25]]
    assert yc.targets_from_boxes([[], np.zeros((0, 5))], 416).shape == (0, 6)


@pytest.mark.parametrize("normalized", [False, True])
def test_dense_labels_round_trip_to_the_same_loss(normalized):
    torch.manual_seed(1)
    spec = small_spec()
    targets = make_targets(spec, 6)
    second_class = targets[:1].clone()
    second_class[0, 1] = (second_class[0, 1] + 1) % 3
    targets = torch.cat((targets, second_class))
    labels = yc.encode_labels(targets, spec, 2, (64, 96), normalized)
    assert [dense.shape for dense in labels] == [(2, 2, 3, 3, 8), (2, 4, 6, 3, 8), (2, 8, 12, 3, 8)]
    again = yc.targets_from_labels([dense.numpy() for dense in labels], spec, normalized)
    assert len(again) == len(targets)
    heads = make_heads(spec)
    torch.testing.assert_close(yc.YoloLoss(spec)(heads, again), yc.YoloLoss(spec)(heads, targets))


def test_refusals():
    spec = small_spec()
    labels = yc.encode_labels(torch.zeros(0, 6), spec, 1, 64)
    assert yc.targets_from_labels(labels, spec).shape == (0, 6)
    with pytest.raises(ValueError, match=r"boxes_per_image\[0\] has shape \[1, 4\]"):
        yc.targets_from_boxes([[[1, 2, 3, 4]]], 64)
    with pytest.raises(ValueError, match="multiple of every stride"):
        yc.encode_labels(torch.zeros(0, 6), spec, 1, 100)
    with pytest.raises(ValueError, match="order of spec"):
        yc.targets_from_labels(labels[::-1], spec)
    labels[1][0, 2, 3, 1, 4] = 1
    with pytest.raises(ValueError, match=r"without a class at \[0, 2, 3, 1\]"):
        yc.targets_from_labels(labels, spec)


def test_every_argument_may_be_on_the_device(real_device):
    spec, boxes = yc.HeadSpec.yolov3(20), torch.tensor([[241.0, 193, 275, 249, 16]])
    expected = yc.targets_from_boxes([boxes], (416, 320))
    boxes, size, batch_size = (value.to(real_device) for value in (boxes, torch.tensor([416, 320]), torch.tensor(1)))
    for image_size in (size, tuple(size), size.bfloat16()):
        targets = yc.targets_from_boxes([boxes], image_size)
        assert targets.device == boxes.device
        assert torch.equal(targets.cpu(), expected)
    assert torch.equal(yc.targets_from_boxes([list(boxes)], size), expected)
    assert yc.targets_from_boxes([boxes[:0], []], size[0]).device == boxes.device
    labels = yc.encode_labels(targets, spec, batch_size, size)
    torch.testing.assert_close(yc.targets_from_labels(labels, spec), targets)
