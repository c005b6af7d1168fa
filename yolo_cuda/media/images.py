"""The former home of these names, until the last import has moved."""

from yolo_cuda.media.drawing import draw_boxes  # noqa: F401
from yolo_cuda.media.photos import PHOTO_SUFFIXES, is_photo, photo_size, pil_to_rgb, read_photo, write_photo  # noqa: F401
from yolo_cuda.media.resizing import GREY, Letterbox, letterbox  # noqa: F401
