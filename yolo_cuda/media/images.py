"""The former home of these names, until the last import has moved."""

from yolo_cuda.media.photos import PHOTO_SUFFIXES, is_photo, photo_size, read_photo, write_photo  # noqa: F401
from yolo_cuda.media.resizing import Letterbox, letterbox  # noqa: F401
