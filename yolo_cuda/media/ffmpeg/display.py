"""Shows decoded frames as a player does: deinterlaced, cropped, upright, with square pixels, in SDR RGB."""

import struct
from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import av
import numpy as np
from av.filter import Graph
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

from yolo_cuda.media.photos import check_pixel_count

_Filter = tuple[str, str | None]  # FFmpeg's name and arguments

_HIGH_DYNAMIC_RANGE = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)


class Display:
    """Converts the frames of one stream."""

    def __init__(self, stream: av.VideoStream) -> None:
        self._time_base, self._pixel_aspect = stream.time_base, float(stream.sample_aspect_ratio or 1)
        self._is_sideways, self._cropping = False, _cropping_filters(stream)
        self._reformatter = VideoReformatter()  # it keeps its tables, which take seconds to build for HDR

    def upright(self, frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        """Deinterlaces, crops and turns frames. Only deinterlacing holds one back."""
        for _, group in groupby(
            frames, lambda frame: (frame.width, frame.height, frame.format.name, frame.interlaced_frame)
        ):
            first = next(group)
            filters = [("yadif", None)] * first.interlaced_frame + self._cropping + _turning_filters(first)
            self._is_sideways = any(name == "transpose" for name, _ in filters)
            alike = chain([first], group)  # noqa: B031 (the rest of the group)
            yield from self._filtered(first, alike, filters) if filters else alike

    def to_rgb(self, frame: av.VideoFrame) -> np.ndarray:
        """The `[H, W, 3]` uint8 pixels of a frame that `upright` has just given."""
        stretch = (1, self._pixel_aspect) if self._is_sideways else (self._pixel_aspect, 1)
        width, height = max(1, round(frame.width * stretch[0])), max(1, round(frame.height * stretch[1]))
        check_pixel_count(width, height)
        is_hdr = frame.color_trc in _HIGH_DYNAMIC_RANGE
        transfer, primaries = (ColorTrc.BT709, ColorPrimaries.BT709) if is_hdr else (None, None)
        rgb = self._reformatter.reformat(
            frame, width, height, "rgb24", dst_color_trc=transfer, dst_color_primaries=primaries
        )
        return np.ascontiguousarray(rgb.to_ndarray())

    def _filtered(
        self, first: av.VideoFrame, frames: Iterable[av.VideoFrame], filters: list[_Filter]
    ) -> Iterator[av.VideoFrame]:
        graph = Graph()
        source = graph.add_buffer(
            width=first.width, height=first.height, format=first.format, time_base=self._time_base
        )
        graph.link_nodes(source, *(graph.add(*each) for each in filters), graph.add("buffersink")).configure()
        for frame in chain(frames, [None]):
            graph.vpush(frame)
            try:
                while True:
                    yield graph.vpull()
            except (av.BlockingIOError, av.EOFError):
                continue


def _cropping_filters(stream: av.VideoStream) -> list[_Filter]:
    """A container may hide the picture's edges, as QuickTime's clean aperture does."""
    if (edges := stream.codec_context.coded_side_data.get("frame_cropping")) is None:
        return []
    top, bottom, left, right = struct.unpack("<4I", edges)
    return [("crop", f"iw-{left + right}:ih-{top + bottom}:{left}:{top}")]


def _turning_filters(frame: av.VideoFrame) -> list[_Filter]:
    """The display matrix takes a stored (x, y) to (a·x + c·y, b·x + d·y). Phones turn and mirror by it."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return []
    (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    swaps = abs(b) > abs(a)
    steps = {
        ("hflip", None): (b if swaps else a) < 0,
        ("vflip", None): (c if swaps else d) < 0,
        ("transpose", "cclock_flip"): swaps,
    }
    return [step for step, is_needed in steps.items() if is_needed]
