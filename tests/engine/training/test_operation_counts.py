"""What a training step asks of a GPU, counted over the emulated kernels."""

import itertools

import torch

import yolo_cuda as yc
from tests.cases import make_targets
from yolo_cuda.data.loader import Batch
from yolo_cuda.engine.training.distributed import process_group
from yolo_cuda.engine.training.learner import Learner
from yolo_cuda.engine.training.settings import Settings


def test_a_bfloat16_step_of_full_yolov3(pretend_gpu):
    with process_group("cuda") as group:
        learner = Learner(yc.YOLOv3(), Settings(batch=2), group)
    images = torch.rand(2, 32, 32, 3, device="cuda").permute(0, 3, 1, 2)
    batches = itertools.repeat(Batch(images, make_targets(learner.model.spec, 4, device="cuda")))
    assert learner.dtype == torch.bfloat16
    with pretend_gpu.counting() as counts:
        learner.step(batches, 1, 1e-4)
    operations = counts.operations
    assert not counts.syncs
    assert not counts.event_waits
    assert operations.total() <= 560, operations
    assert operations["_to_copy"] + operations["_foreach_copy_"] <= 20, operations
