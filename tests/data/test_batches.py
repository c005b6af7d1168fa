import pytest
import torch

import yolo_cuda as yc
from tests.data import trees
from tests.data.samples import write
from tests.data.trees import cats
from tests.test_docs import run_python_blocks


def test_batches_hold_every_photo_once_with_its_boxes(tmp_path):
    trees.voc(tmp_path, cats(5))
    dataset = yc.Dataset(tmp_path)
    batches = list(dataset.batches("all", batch_size=3, size=32))
    assert [tuple(images.shape) for images, _ in batches] == [(3, 3, 32, 32), (2, 3, 32, 32)]
    box = [0, 0.25, 0.4375, 0.25, 0.25]
    torch.testing.assert_close(batches[1].targets, torch.tensor([[0, *box], [1, *box]]))
    assert [len(next(dataset.batches(name, size=(32, 64))).images) for name in ("train", "val")] == [4, 1]


def test_each_pass_over_train_varies_unless_it_is_seeded(tmp_path):
    trees.voc(tmp_path, cats(5))
    dataset = yc.Dataset(tmp_path)
    first, second, third, fourth = (next(dataset.batches(size=32, seed=seed)).images for seed in (None, None, 1, 1))
    assert (first.equal(second), third.equal(fourth)) == (False, True)


def test_batches_pass_over_no_broken_photo_in_silence(tmp_path):
    write(next(iter(trees.voc(tmp_path, cats(3)))), "<html>")
    with pytest.raises(yc.InputError, match=r"p0\.jpg: not a photo"):
        yc.Dataset(tmp_path).batches("all")
    with pytest.warns(UserWarning, match=r"left out: .*p0\.jpg"):
        assert len(next(yc.Dataset(tmp_path).batches("all", size=32, skip_broken=True)).images) == 2


def test_the_loop_in_the_manual(tmp_path):
    trees.voc(tmp_path, cats(2))
    assert run_python_blocks("docs/datasets.md", data=tmp_path)["optimizer"].state
