import csv
import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import yolo_cuda as yc
from tests.data.samples import photo, write
from yolo_cuda.data.loader import Batch
from yolo_cuda.engine.diagnostics.demo import small_architecture
from yolo_cuda.engine.training.data import read_data
from yolo_cuda.engine.training.distributed import ProcessGroup
from yolo_cuda.engine.training.folder import RunFolder
from yolo_cuda.engine.training.learner import Learner
from yolo_cuda.engine.training.readback import AsyncReadback
from yolo_cuda.engine.training.schedule import Schedule
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.engine.training.start import first_model
from yolo_cuda.reports.progress import Display
from yolo_cuda.weights import build, open_pretrained, read_checkpoint

CPU = ProcessGroup(torch.device("cpu"))
QUIET = Display(quiet=True)


def figures_of(*args, **options):
    figures = yc.evaluate(*args, **options)
    figures.pop("seconds_per_image", None)
    return figures


def model_for(settings, data):
    return first_model(
        settings, data, settings.weights and open_pretrained(settings.weights, settings.model), QUIET
    ).model


def random_batch(seed=0):
    images = torch.rand(4, 3, 64, 64, generator=torch.Generator().manual_seed(seed))
    return Batch(images, torch.tensor([[0, 1, 0.5, 0.5, 0.3, 0.3], [3, 2, 0.2, 0.7, 0.2, 0.2]]))


def new_learner(group=CPU, **flags):
    torch.manual_seed(0)
    return Learner(build(small_architecture(width=8, side=64)), Settings(**flags), group)


def test_a_run_leaves_its_files(unbroken):
    folder = RunFolder(unbroken.out)
    for picture in (
        folder.batch,
        folder.losses,
        unbroken.out / "predictions.jpg",
        unbroken.out / "precision_recall.png",
    ):
        assert Image.open(picture).convert("L").entropy() > 0.3
    with folder.table.open() as file:
        rows = list(csv.DictReader(file))
    assert [row["epoch"] for row in rows] == ["1", "2", "3"]
    logged = EventAccumulator(str(folder.events)).Reload().Scalars("loss/box")
    assert [event.value for event in logged] == pytest.approx([float(row["box"]) for row in rows], rel=1e-5)
    for path in (unbroken.best, unbroken.last):
        model = yc.load(path)
        assert (model.names, model.input_size) == (["circle", "square", "triangle"], (64, 64))
        assert 0 <= model.metadata["best_conf"] < 1
    assert yc.load(unbroken.best).metadata["best_conf"] == unbroken.metrics["best_conf"]
    assert len(folder.train_list.read_text().splitlines()) == 22
    assert folder.val_list.read_text().splitlines() == list(map(str, unbroken.val_photos))


def test_the_reported_figures_are_those_of_eval(unbroken, shapes):
    assert unbroken.metrics == figures_of(unbroken.best, shapes, device="cpu")


def test_an_earlier_run_is_never_overwritten(unbroken, shapes, flags, tmp_path, monkeypatch, no_pictures):
    with pytest.raises(yc.InputError, match="from an earlier run"):
        yc.train(shapes, out=unbroken.out, **flags)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(unbroken.out, "runs/train")
    random_state = torch.get_rng_state()
    assert yc.train(shapes, **flags | {"epochs": 1}).out.name == "train-2"
    assert (tmp_path / "runs/train/last.safetensors").read_bytes() == unbroken.last.read_bytes()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_two_runs_cannot_share_a_folder(shapes, flags, tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(yc.InputError, match="another run is writing"):
        yc.train(shapes, out=tmp_path, **flags)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"epochs": 0}, "epochs must be a whole number from 1"),
        ({"batch": 2.5}, "batch must be a whole number"),
        ({"lr": math.nan}, "lr must be a number"),
        ({"mosaic": 2}, "mosaic must be a number from 0 to 1"),
        ({"size": 100}, "not a multiple of 16"),
        ({"anchors": "yes"}, "one of auto, keep, fit"),
        ({"freeze": 2}, "would keep layer 0 random"),
        ({"size": 16, "batch": 1}, "single value to learn from; try --batch 2"),
        ({"size": 8192, "batch": 4096}, "too little memory for batch 4096; try --batch 2048 --accumulate 4"),
        ({"resize": "crop"}, "letterbox"),
        ({"imgsz": 64}, "no training setting 'imgsz'"),
        ({"resume": True}, "nothing to resume"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(wrong, cause, shapes, flags, tmp_path):
    with pytest.raises(yc.InputError, match=cause):
        yc.train(shapes, out=tmp_path / "run", **flags | wrong)
    assert not (tmp_path / "run").exists()


def test_a_broken_photo_stops_the_run_or_is_named(shapes, flags, tmp_path, capsys):
    data = shutil.copytree(shapes.parent, tmp_path / "data")
    write(data / "images/val/0002.jpg", "")
    with pytest.raises(yc.InputError, match=r"0002\.jpg: not a photo"):
        yc.train(data, out=tmp_path / "run", **flags)
    assert len(read_data(data, Settings(skip_broken=True), {}, Display()).val) == 4
    assert f"left out: {data}/images/val/0002.jpg" in capsys.readouterr().err


def test_fine_tuning_with_one_class_keeps_frozen_layers(unbroken, tmp_path, no_pictures):
    for index in range(3):
        photo(tmp_path / f"data/{index}.png", (40 + index, 30))
        write(tmp_path / f"data/{index}.txt", "0 0.5 0.5 0.3 0.5")
    options = {"weights": unbroken.best, "freeze": 3, "size": (32, 96), "epochs": 2, "device": "cpu"}
    result = yc.train(tmp_path / "data", out=tmp_path / "run", **options)
    before, after = yc.load(unbroken.best), yc.load(result.last)
    assert (after.names, after.input_size) == (["0"], (32, 96))
    torch.testing.assert_close(after.blocks[:3].state_dict(), before.blocks[:3].state_dict(), rtol=0, atol=0)
    assert not torch.equal(after.blocks[3].conv.weight, before.blocks[3].conv.weight)

    # The model knows the photos that it was trained on, so it is not scored on them.
    assert result.metrics["images"] == yc.evaluate(result.best, tmp_path / "data")["images"] == 1
    assert yc.evaluate(yc.load(result.best), tmp_path / "data")["images"] == 1
    assert figures_of(result.best, tmp_path / "data", result.metrics["split"]) == result.metrics
    assert yc.evaluate(result.best, tmp_path / "data", "all")["images"] == 3
    assert yc.evaluate(unbroken.best, tmp_path / "data")["images"] == 3


@pytest.mark.parametrize("model", [None, "tiny"])
def test_official_weights_keep_their_anchors_for_other_classes(model, real_data):
    weights = real_data / "darknet/yolov3-tiny.weights"
    data = read_data(real_data / "bccd", Settings(), {}, QUIET)
    ours, theirs = model_for(Settings(model, str(weights)), data), yc.load(weights)
    assert (ours.spec.anchors, ours.spec.num_classes) == (theirs.spec.anchors, 3)
    assert torch.equal(ours.blocks[12].conv.weight, theirs.blocks[12].conv.weight)


def test_anchors_are_refitted_only_where_they_are_poor(shapes, flags):
    data = read_data(shapes, Settings(), {}, QUIET)

    def anchors(**more):
        return model_for(Settings(str(flags["model"]), **more), data).spec.anchors

    own = small_architecture(side=64).spec.anchors
    assert anchors() == anchors(size=(512, 512), anchors="keep") == own != anchors(anchors="fit")
    ((coarse,), (fine,)) = anchors(size=(512, 512))
    assert coarse[0] > fine[0] > 70


def test_the_schedule():
    schedule = Schedule(Settings(epochs=20, batch=4, multi_scale=True), np.ones((38, 2)), small_architecture())
    rates = [0.01 * schedule.share_of_peak_lr(step) for step in range(200)]
    assert rates[:20] == pytest.approx([0.0005 * step for step in range(1, 21)])
    assert rates[20:] == sorted(rates[20:], reverse=True)
    assert rates[-1] == pytest.approx(1e-4, rel=0.01)

    first, second = (list(schedule.orders(0, ProcessGroup(CPU.device, rank, 2))) for rank in range(2))
    assert {int(index) for order in first[:10] + second[:10] for index in order.photos} == set(range(38))
    assert [order.size for order in first] == [order.size for order in second]
    assert len({order.size for order in first}) > 2
    assert len({order.seed for order in first + second}) == 400
    assert (first[0].augmentation.mosaic, first[-1].augmentation.mosaic, first[-1].size) == (0.25, 0, (128, 128))


@pytest.mark.parametrize(
    ("given", "shape"),
    [
        ({}, (96, 128)),
        ({"size": 128}, (96, 128)),
        ({"size": (128, 128)}, (128, 128)),
        ({"resize": "stretch"}, (128, 128)),
    ],
)
def test_batches_are_trimmed_unless_the_size_is_exact(given, shape):
    architecture = small_architecture().adapted(resize=given.get("resize"))
    schedule = Schedule(Settings.from_flags(given | {"epochs": 1}), np.array([[640, 480]]), architecture)
    assert next(schedule.orders(0, CPU)).size == schedule.smallest_size() == shape


def test_a_run_follows_its_model_on_flips_and_resizing(shapes, flags, tmp_path, no_pictures):
    cfg = write(tmp_path / "text.cfg", flags["model"].read_text().replace("[net]", "[net]\nflip=0"))
    first = yc.train(shapes, out=tmp_path / "first", resize="stretch", **flags | {"model": cfg, "epochs": 1})
    second = yc.train(shapes, out=tmp_path / "second", weights=first.best, epochs=1, device="cpu")
    for result in (first, second):
        model, _, state = read_checkpoint(result.last)
        assert (model.resize, state["settings"]["flip"]) == ("stretch", 0)


def test_several_datasets_train_as_one(shapes, flags, tmp_path, no_pictures):
    write(tmp_path / "more/classes.txt", "star\nSquare")
    for index in range(5):
        photo(tmp_path / f"more/{index}.png", (40 + index, 30))
        write(tmp_path / f"more/{index}.txt", f"{index % 2} 0.5 0.5 0.3 0.5")
    result = yc.train([shapes, tmp_path / "more"], out=tmp_path / "run", **flags | {"epochs": 1})
    assert yc.load(result.best).names == ["circle", "square", "triangle", "star"]
    assert len(RunFolder(result.out).train_list.read_text().splitlines()) + len(result.val_photos) == 32
    assert yc.evaluate(result.best, tmp_path / "more")["trained_on"] == 0


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_non_finite_step_changes_nothing(precision):
    learner, batch = new_learner(precision=precision), random_batch()
    for number in range(3):
        learner.step(iter([batch]), number, 1e-3)
    before = {name: tensor.clone() for name, tensor in learner.tensors().items() if tensor.is_floating_point()}
    assert learner.step(iter([batch._replace(images=batch.images * math.inf)]), 3, 1e-3).isnan().all()
    torch.testing.assert_close({name: learner.tensors()[name] for name in before}, before, rtol=0, atol=0)
    assert learner.step(iter([batch]), 4, 1e-3).isfinite().all()
    for index in (0, 5):  # one for Adam and one for Muon
        assert not torch.equal(learner.model.blocks[index].conv.weight, before[f"model.blocks.{index}.conv.weight"])


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("layer", [0, 5], ids=["adam", "muon"])
def test_one_overflowed_gradient_stops_both_optimisers(layer, precision):
    learner = new_learner(precision=precision)
    learner.step(iter([random_batch()]), 0, 1e-3)
    before = [parameter.clone() for parameter in learner.model.parameters()]
    learner.model.blocks[layer].conv.weight.register_hook(lambda grad: grad * math.inf)
    assert not learner.step(iter([random_batch()]), 1, 1e-3).isfinite().all()
    torch.testing.assert_close(list(learner.model.parameters()), before, rtol=0, atol=0)


def test_accumulation_averages_the_gradients():
    once, twice = new_learner(precision="float32"), new_learner(precision="float32", accumulate=2)
    figures = [learner.step(iter([random_batch()] * 2), 0, 1e-3) for learner in (once, twice)]
    torch.testing.assert_close(*figures)


def test_the_readback_is_a_fixed_number_of_steps_late():
    readback, received = AsyncReadback(lag=2), []
    for step in range(4):
        readback.put(torch.tensor([step]))
        received.append(list(readback.take()))
    assert (received, list(readback.take(everything=True))) == ([[], [], [[0]], [[1]]], [[2], [3]])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_step_on_a_gpu_never_waits_for_it():
    learner, readback = new_learner(ProcessGroup(torch.device("cuda", 0))), AsyncReadback(lag=4)
    batch = Batch(*(tensor.cuda() for tensor in random_batch()))
    learner.step(iter([batch]), 0, 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        readback.put(learner.step(iter([batch]), 1, 1e-3))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(math.isfinite, next(readback.take(everything=True))))
