"""Under autocast, parameters are cast in a few groups, with the results of casting each alone."""

import pytest
import torch
from torch.nn.utils import prune

import yolo_cuda as yc
from tests.cases import make_targets


def gradients(model, images, heads=slice(None)):
    model.zero_grad()
    with torch.autocast(images.device.type, torch.bfloat16):
        sum(head.float().square().mean() for head in model(images)[heads]).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("heads", [slice(None), slice(1)], ids=["all heads", "one head"])
def test_gradients_equal_autocasts_own(real_device, zoo, heads):
    model, images = zoo.to(real_device).requires_grad_(), torch.rand(2, 3, *zoo.input_size, device=real_device)
    model.blocks[0].requires_grad_(False)
    grouped = gradients(model, images, heads)
    model._cast_groups = {}
    alone = gradients(model, images, heads)
    assert [name for name in grouped if grouped[name] is None] == [name for name in alone if alone[name] is None]
    torch.testing.assert_close(grouped, alone, rtol=0, atol=0)


def test_hooks_of_a_convolution_still_run(zoo):
    conv = zoo.requires_grad_().blocks[0].conv
    prune.l1_unstructured(conv, "weight", 0.5)
    for _ in range(2):  # the second pass needs the weight that the hook makes anew
        grad = gradients(zoo, torch.rand(2, 3, *zoo.input_size))["blocks.0.conv.weight_orig"]
        assert torch.equal(grad != 0, conv.weight_mask.bool())


def test_full_yolov3_casts_in_few_launches(quick_pretend_gpu):
    model = yc.YOLOv3().to("cuda", memory_format=torch.channels_last)
    images, targets = torch.rand(2, 3, 32, 32, device="cuda"), make_targets(model.spec, 4, device="cuda")
    with quick_pretend_gpu.counting() as counts:
        with torch.autocast("cuda", torch.bfloat16):
            heads = model(images)
        yc.YoloLoss(model.spec)(heads, targets).total.backward()
    assert counts.operations["_to_copy"] + counts.operations["_foreach_copy_"] == 9  # the images, and 4 groups each way
    assert not counts.syncs
