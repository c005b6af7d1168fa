import numpy as np

from yolo_cuda.media.photos import photo_info, read_photo
from yolo_cuda.reports.pictures import Tile, write_contact_sheet


def test_a_contact_sheet_scales_boxes_with_their_photos_and_is_marked(tmp_path):
    tile = Tile(np.zeros((32, 64, 3), np.uint8), [[8, 8, 32, 24]], [0], colours=[(9, 99, 199)], captions=[""])
    write_contact_sheet(tmp_path / "a.png", [tile, tile._replace(boxes=[], labels=[], colours=[], captions=[])], ["a"])
    rows, columns = np.nonzero((read_photo(tmp_path / "a.png") == (9, 99, 199)).all(axis=2))
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == (64, 64, 256, 192)
    assert photo_info(tmp_path / "a.png") == (256, 1028, 1, True)


def test_titles_and_the_legend_go_above_the_photos(tmp_path, photo):
    tile = Tile(photo, [], [], title="犬\udcff.jpg\n" + "long " * 99)
    write_contact_sheet(tmp_path / "a.png", [tile], [], legend=[("missed", (255, 0, 0))])
    sheet = read_photo(tmp_path / "a.png")
    assert (sheet.shape, sheet[0, 0].tolist()) == ((3 * 21 + 341, 512, 3), [255, 0, 0])
