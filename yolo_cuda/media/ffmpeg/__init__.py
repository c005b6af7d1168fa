"""Video files and cameras, through PyAV. This package is imported only once a video is met."""

from importlib.util import find_spec

from yolo_cuda.utils.errors import InputError

if find_spec("av") is None:
    raise InputError("videos and cameras need PyAV: pip install av")
