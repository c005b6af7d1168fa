import numpy as np
import pytest

from tests.media.support import greys, write_clip
from yolo_cuda.media.frames import read_frames
from yolo_cuda.utils.errors import SkippedWarning

av = pytest.importorskip("av")


def rewrite(path, frames, times, sound_from=None, is_complete=True):
    from yolo_cuda.media.ffmpeg.writer import VideoWriter

    writer = VideoWriter(path, frames[0].shape[:2], 10, sound_from)
    for frame, time in zip(frames, times, strict=True):
        writer.write(frame, time, 0.1)
    writer.close(is_complete)
    return list(read_frames(path))


@pytest.mark.parametrize("times", [[0, 0.033, 0.067, 0.5, 2], np.arange(5) / 119.937, np.arange(5) * 600.0], ids=str)
def test_each_frame_keeps_its_time_in_a_file_for_browsers(tmp_path, times):
    frames = rewrite(tmp_path / "a.mp4", greys(5), times)
    np.testing.assert_allclose([frame.time for frame in frames], times, atol=1e-5)
    with av.open(tmp_path / "a.mp4") as file:
        decoder = file.streams.video[0].codec_context
        assert (decoder.name, decoder.pix_fmt) == ("h264", "yuv420p")
        assert file.duration / av.time_base == pytest.approx(times[-1] + 0.1, abs=1e-3)
    content = (tmp_path / "a.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")


@pytest.mark.parametrize(("size", "stored"), [((1, 1), (2, 2)), ((33, 47), (34, 48)), ((4, 32768), (2, 16384))])
def test_any_size_is_written_in_its_colour(tmp_path, size, stored):
    (frame,) = rewrite(tmp_path / "a.mp4", [np.full((*size, 3), (200, 40, 90), np.uint8)], [0])
    assert frame.image.shape[:2] == stored
    np.testing.assert_allclose(frame.image.mean(axis=(0, 1)), (200, 40, 90), atol=4)


def test_a_frame_of_another_size_is_letterboxed(tmp_path):
    _, second = rewrite(tmp_path / "a.mp4", [*greys(1), *greys(1, (64, 32))], [0, 0.1])
    np.testing.assert_allclose(second.image[16, [4, 24, 44], 0], [128, 0, 128], atol=4)


@pytest.mark.parametrize(
    ("name", "is_complete", "seconds"), [("a.mp4", True, 2), ("a.ts", True, 2), ("a.mp4", False, 1)]
)
def test_the_sound_comes_along(tmp_path, name, is_complete, seconds):
    source = write_clip(tmp_path / name, greys(10), sound=2)
    rewrite(tmp_path / "b.mp4", greys(10), np.arange(10) / 10, source, is_complete)
    with av.open(tmp_path / "b.mp4") as file:
        assert file.streams.audio[0].codec_context.name == "aac"
        samples = np.hstack([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    assert len(samples) / 48000 == pytest.approx(seconds, abs=0.1)
    assert np.abs(np.fft.rfft(samples[:48000])).argmax() == round(3200 / (2 * np.pi))


def test_a_source_that_has_gone_costs_only_the_sound(tmp_path):
    with pytest.warns(SkippedWarning, match="gone.mp4: its sound"):
        assert len(rewrite(tmp_path / "a.mp4", greys(2), [0, 0.1], tmp_path / "gone.mp4")) == 2
