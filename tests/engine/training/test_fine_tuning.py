"""Fine-tuning must not cost a model what it knows."""

import pytest
import torch

import yolo_cuda as yc
from yolo_cuda.data.shapes import write_shapes
from yolo_cuda.engine.diagnostics.demo import small_architecture
from yolo_cuda.engine.training.data import read_data
from yolo_cuda.engine.training.rates import Rates, default_batch
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.engine.training.start import first_model
from yolo_cuda.reports.progress import Display
from yolo_cuda.weights import build, open_pretrained
from yolo_cuda.weights.cfg.writer import format_cfg


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The checkpoint of a model that finds the shapes."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "small.cfg").write_text(format_cfg(small_architecture(width=8, side=64)))
    data = write_shapes(folder / "shapes", {"train": 160, "val": 4}, side=64, seed=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("yolo_cuda.engine.training.recorder.plot_history", lambda *_: None)
        patch.setattr("yolo_cuda.engine.training.run.write_report", lambda *_: None)
        options = {"model": folder / "small.cfg", "epochs": 12, "val_every": 12, "device": "cpu"}
        return yc.train(data, out=folder / "run", quiet=True, **options).best


@pytest.fixture(scope="module")
def few_more(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("few"), {"train": 8, "val": 40}, side=64, seed=2)


def test_a_trained_model_survives_a_short_run(trained, few_more, tmp_path, capsys, no_pictures):
    before = yc.evaluate(trained, few_more, device="cpu")
    result = yc.train(few_more, weights=trained, out=tmp_path, epochs=20, val_every=10, device="cpu")
    assert before["AP50"] > 0.4
    assert result.start["AP"] == before["AP"] <= result.metrics["AP"]
    assert result.history[-1]["AP"] > before["AP"] - 0.01
    output = capsys.readouterr().err
    assert "keeps 3 of 3 classes, by name: circle, square, triangle" in output
    assert f"starting weights  AP50 {before['AP50']:6.3f}" in output


def test_the_starting_weights_stay_best_until_they_are_beaten(trained, few_more, tmp_path, no_pictures):
    result = yc.train(few_more, weights=trained, out=tmp_path, epochs=2, lr=1.0, anchors="fit", device="cpu")
    best, start = yc.load(result.best), yc.load(trained)
    assert result.history[-1]["AP"] < result.start["AP"] == result.metrics["AP"]
    assert best.spec == start.spec != yc.load(result.last).spec
    torch.testing.assert_close(best.state_dict(), start.state_dict(), rtol=0, atol=0)


def test_a_model_that_knows_the_classes_keeps_even_poor_anchors(trained, few_more):
    settings, display = Settings(size=512), Display(quiet=True)
    start = first_model(settings, read_data(few_more, settings, {}, display), open_pretrained(trained), display)
    assert start.model.spec == yc.load(trained).spec


def test_trained_layers_learn_by_their_size_and_by_the_number_of_boxes():
    model = build(small_architecture())
    for index, size in enumerate([0.4, 0.05]):
        torch.nn.init.constant_(model.blocks[index].conv.weight, size)
    few, many = (Rates.choose(model, [0, 1, 7], False, 400, boxes, None) for boxes in (2_500 / 8, 10_000))
    assert [many.factors[f"blocks.{index}.conv.weight"] for index in (0, 1)] == [4, 0.5]
    assert few.factors == pytest.approx({name: factor / 4 for name, factor in many.factors.items()})
    assert {name.split(".")[1] for name in many.factors} == {"0", "1", "7"}  # no new layer
    assert many.factors["blocks.7.conv.weight"] == 1  # a head
    with_five_boxes = [Rates.choose(model, [7], False, steps, 5, None) for steps in (35, 700)]
    assert [rates.factors["blocks.7.conv.weight"] for rates in with_five_boxes] == [1, 0.1]
    assert (many.peak_lr, many.freezes_statistics) == (3e-3, False)


@pytest.mark.parametrize(("has_weights", "batches"), [(True, [8, 8, 16]), (False, [8, 16, 16])])
def test_short_runs_take_smaller_batches(has_weights, batches):
    assert [default_batch(16, 200, epochs, has_weights) for epochs in (10, 30, 100)] == batches


@pytest.mark.slow
def test_the_official_weights_survive_five_epochs_on_their_own_classes(real_data, tmp_path, no_pictures):
    result = yc.train(
        real_data / "coco_sample", weights=real_data / "darknet/yolov3-tiny.weights", out=tmp_path, epochs=5
    )
    assert result.metrics["AP"] >= result.start["AP"] > 0.2
    assert result.history[-1]["AP"] > result.start["AP"] - 0.01
