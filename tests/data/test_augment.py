import numpy as np
import pytest
import torch
from PIL import Image

from tests.data.samples import write
from yolo_cuda.data.augment import draw_layout, place_boxes
from yolo_cuda.data.augment_options import Augmentation
from yolo_cuda.data.dataset import Dataset
from yolo_cuda.data.loader import BatchOrder, Loader, Photos, one_pass
from yolo_cuda.data.render import pack, render
from yolo_cuda.data.sampler import BatchSampler
from yolo_cuda.media.photos import read_photo
from yolo_cuda.media.resizing import letterbox, resize

GEOMETRY = {"scale": 0.6, "aspect": 0.4, "shift": 0.3, "flip": 0.5, "flip_vertical": 0.5}


def augment(photos, boxes, size, limits, seed=0, device="cpu", stretch=False):
    sizes = np.array([photo.shape[1::-1] for photo in photos])
    layout = draw_layout(sizes, size, limits, np.random.default_rng(seed), stretch)
    return render(pack(photos, layout).to(torch.device(device))).cpu(), place_boxes(layout, boxes)


@pytest.mark.parametrize("stretch", [False, True])
def test_without_augmentation_it_is_the_input_of_detection(stretch, real_device):
    rng = np.random.default_rng(0)
    photos = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in [(48, 144), (32, 16), (64, 96), (1, 1)]]
    images, _ = augment(photos, [np.empty((0, 5), np.float32)] * 4, (64, 96), Augmentation(), 0, real_device, stretch)
    assert images.is_contiguous(memory_format=torch.channels_last)
    expected = np.stack([letterbox(photo, (64, 96), stretch=stretch)[0] for photo in photos])
    np.testing.assert_allclose((255 * images.permute(0, 2, 3, 1)).round(), expected, atol=1)


@pytest.mark.parametrize("mosaic", [0, 0.5, 1])
def test_boxes_stay_on_their_objects(mosaic, real_device):
    """Each photo is black but for one rectangle, whose colour channel is its class."""
    photos, boxes = [], []
    for label, (height, width) in enumerate([(120, 160), (200, 100), (90, 90)]):
        photos.append(np.zeros((height, width, 3), np.uint8))
        photos[-1][height // 10 : height // 2, width // 5 : width * 7 // 10, label] = 255
        boxes.append(np.array([[0.2, 0.1, 0.7, 0.5, label]], np.float32))
    found = 0
    for seed in range(20):
        images, targets = augment(photos, boxes, (96, 128), Augmentation(mosaic=mosaic, **GEOMETRY), seed, real_device)
        lit = (images > 0.75).numpy()
        for image, label, x, y, w, h in targets * (1, 1, 128, 96, 128, 96):
            x1, y1, x2, y2 = (round(side) for side in (x - w / 2, y - h / 2, x + w / 2, y + h / 2))
            assert lit[int(image), int(label), y1 + 1 : y2 - 1, x1 + 1 : x2 - 1].all()
            if not mosaic:  # the photo appears once, so nothing may be lit beyond its box
                lit[int(image), int(label), max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = False
                assert not lit[int(image)].any()
        found += len(targets)
    assert found > (100 if mosaic == 1 else 50)


def test_boxes_that_are_mostly_cut_off_are_dropped():
    layout = draw_layout(np.array([[100, 100]]), (100, 100), Augmentation(), np.random.default_rng(0))
    layout.origin[...] = (50, 0)
    targets = place_boxes(layout, [np.array([[0.4, 0, 0.55, 0.5, 1], [0.42, 0, 0.62, 0.5, 2]], np.float32)])
    np.testing.assert_allclose(targets, [[0, 1, 0.95, 0.25, 0.1, 0.5]], atol=1e-6)


def test_a_large_object_keeps_its_box_while_it_is_plain_to_see():
    layout = draw_layout(np.array([[100, 100]]), (100, 100), Augmentation(), np.random.default_rng(0))
    layout.origin[...] = (80, 0)
    targets = place_boxes(layout, [np.array([[0, 0, 0.9, 0.9, 1], [0.1, 0, 1, 0.9, 2]], np.float32)])
    np.testing.assert_allclose(targets, [[0, 1, 0.9, 0.45, 0.2, 0.9]], atol=1e-6)


def test_hue_and_saturation_leave_grey_alone_and_value_scales_it():
    photos = [np.array([[[100, 100, 100], [150, 80, 60]]], np.uint8)] * 64
    boxes = [np.empty((0, 5), np.float32)] * 64
    images = 255 * augment(photos, boxes, (1, 2), Augmentation(hue=0.1, saturation=0.5))[0]
    np.testing.assert_allclose(images[..., 0], 100, atol=0.01)
    assert images[..., 1].std(0).min() > 3
    greys = 255 * augment(photos, boxes, (1, 2), Augmentation(value=0.25))[0][..., 0]
    assert 80 <= greys.min() < 85
    assert 120 < greys.max() <= 125


@pytest.fixture
def odd_photos(tmp_path):
    ramp = np.linspace(0, 255, 40 * 60).reshape(40, 60).astype(np.uint8)
    rgb, exif = Image.fromarray(np.dstack([ramp, ramp[::-1], ramp // 2])), Image.Exif()
    exif[0x0112] = 6
    rgb.save(tmp_path / "turned.jpg", exif=exif)
    rgb.resize((1200, 800)).save(tmp_path / "large.jpg")
    Image.fromarray(ramp.astype(np.uint16) << 8).save(tmp_path / "deep.png")
    for mode, ending in {"RGB": "JPG", "L": "jpg", "CMYK": "jpg", "RGBA": "png", "P": "png"}.items():
        rgb.convert(mode).save(tmp_path / f"{mode}.{ending}")
    for path in list(tmp_path.iterdir()):
        write(path.with_suffix(".txt"), "0 0.5 0.5 0.5 0.5")
    split = Dataset(tmp_path).read("all")
    assert len(split) == 8
    return split


def test_training_decodes_what_detection_decodes(odd_photos):
    photos = Photos(odd_photos, (60, 60), cache_bytes=0)
    for index, path in enumerate(odd_photos.photos):
        expected = resize(read_photo(path), (64, 96), antialias=True) if path.stem == "large" else read_photo(path)
        np.testing.assert_allclose(photos[index].astype(int), expected, atol=3)


def test_the_cache_is_bounded(odd_photos):
    photos = Photos(odd_photos, (60, 60), cache_bytes=3 * 40 * 60 * 3)
    assert sum(photos[index] is photos[index] for index in range(8)) == 3


def test_a_batch_depends_on_its_order_alone(odd_photos, real_device):
    def batch(seed, threads, cache_bytes):
        loader = Loader(odd_photos, (64, 64), real_device, threads, cache_bytes)
        order = BatchOrder(np.arange(8), (64, 64), Augmentation(mosaic=0.5, value=0.2, **GEOMETRY), (seed,))
        return [loader.finish(*loader.prepare(order)) for _ in range(2)][-1]

    torch.testing.assert_close(batch(0, 1, 0), batch(0, 4, 1 << 20), rtol=0, atol=0)
    assert not torch.equal(batch(0, 1, 0).images, batch(1, 1, 0).images)


@pytest.mark.parametrize(("stretch", "height"), [(False, 1 / 3), (True, 0.5)])
def test_one_pass_gives_every_photo_once(stretch, height, odd_photos, real_device):
    batches = list(one_pass(odd_photos, (64, 64), 3, real_device, shuffle=True, stretch=stretch))
    assert [batch.images.shape for batch in batches] == [(count, 3, 64, 64) for count in (3, 3, 2)]
    targets = torch.cat([batch.targets for batch in batches]).cpu()
    assert targets[:, 0].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    np.testing.assert_allclose(targets[:, 4:].sort().values, [[height, 0.5]] * 8, atol=1e-6)


def test_batches_take_the_shape_of_their_photos():
    sizes = np.array([[640, 480], [1920, 1080], [480, 640], [500, 500]]).repeat([8, 8, 8, 4], axis=0)
    sampler = BatchSampler(sizes, (416, 416), 4, seed=0)
    shapes = [sampler.trimmed(photos, (416, 416), 32) for photos in sampler.epoch(0)]
    assert sorted(shapes) == [(320, 416)] * 4 + [(416, 320)] * 2 + [(416, 416)]
    assert sampler.trimmed(np.array([0, 16]), (416, 416), 32) == (416, 416)


def test_an_epoch_holds_every_photo():
    sampler = BatchSampler(np.ones((10, 2), int), (32, 32), 4, seed=0)
    first, second = (sampler.epoch(number).ravel().tolist() for number in range(2))
    assert set(first) == set(second) == set(range(10))
    assert first != second
