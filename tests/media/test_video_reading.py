import socket
import struct
import threading
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tests.media.support import greys, read_until_error, write_clip
from yolo_cuda.media.frames import has_frames, is_readable, read_frames, stated_length
from yolo_cuda.utils.errors import SkippedWarning

av = pytest.importorskip("av")


def numbers(frames):
    return [round(frame.image.mean() / 10) for frame in frames]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.ts", "libx264"),
        ("a.h264", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.flv", "flv"),
        ("a.mpg", "mpeg2video"),
        ("a.mjpeg", "mjpeg"),
    ],
)
def test_a_container_is_read_in_order_and_on_time(tmp_path, name, codec):
    frames = list(read_frames(write_clip(tmp_path / name, greys(12), codec, rate=25)))
    assert numbers(frames) == [frame.number for frame in frames] == list(range(12))
    np.testing.assert_allclose([frame.time for frame in frames], np.arange(12) / 25, atol=1e-3)


@pytest.mark.parametrize("name", ["a", "a.dat", "a.jpg", "http:a%d.mp4", "caf\udce9.avi"])
def test_the_content_decides_not_the_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path = write_clip(tmp_path / "b.mkv", greys(3)).rename(name)
    assert (has_frames(path), is_readable(path), numbers(read_frames(path))) == (True, True, [0, 1, 2])


def test_text_stills_and_cover_art_are_no_videos(tmp_path, photo):
    def as_cover(stream):
        stream.disposition = av.stream.Disposition.attached_pic

    (tmp_path / "notes.nfo").write_text("FFmpeg would scroll through this.\n" * 200)
    Image.fromarray(photo).save(tmp_path / "still.pcx")
    write_clip(tmp_path / "song.mp4", [photo], "mjpeg", sound=0.2, prepare=as_cover)
    for name, cause in {"notes.nfo": "text", "still.pcx": "a photo in a format", "song.mp4": "no video"}.items():
        frames, error = read_until_error(read_frames(tmp_path / name))
        assert (frames, cause in error, is_readable(tmp_path / name)) == ([], True, False)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_frames_are_turned_and_mirrored_as_the_file_says(tmp_path, photo, quarter_turns, mirrored):
    def turn(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=mirrored)

    (frame,) = read_frames(write_clip(tmp_path / "a.mov", [photo], "png", prepare=turn, pix_fmt="rgb24"))
    turned = np.rot90(photo, quarter_turns)
    assert np.array_equal(frame.image, np.fliplr(turned) if mirrored else turned)


@pytest.mark.parametrize(("degrees", "size"), [(0, (32, 96)), (90, (96, 32))])
def test_wide_pixels_become_square(tmp_path, degrees, size):
    def turn(stream):
        stream.set_display_rotation(degrees)

    path = write_clip(tmp_path / "a.mp4", greys(1), prepare=turn, sample_aspect_ratio=Fraction(2))
    assert next(read_frames(path)).image.shape[:2] == size


def write_planes(path, luma, blue, red, options=None, **tags):
    """Five frames of the given YUV values, where `luma` is for the even and the odd rows."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 10, options, width=48, height=32)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        planes = np.repeat(np.array([*luma * 16, *[blue] * 8, *[red] * 8], np.uint8)[:, None], 48, axis=1)
        for frame in [*(av.VideoFrame.from_ndarray(planes, "yuv420p") for _ in range(5)), None]:
            file.mux(stream.encode(frame))
    return path


@pytest.mark.parametrize(
    ("yuv", "tags"),
    [((145, 54, 34), {"colorspace": 6}), ((173, 42, 26), {"colorspace": 1}), ((150, 44, 21), {"color_range": 2})],
)
def test_colours_follow_the_stated_matrix_and_range(tmp_path, yuv, tags):
    frame = next(read_frames(write_planes(tmp_path / "a.mp4", [yuv[0]] * 2, *yuv[1:], **tags)))
    np.testing.assert_allclose(frame.image[9, 9], [0, 255, 0], atol=4)


def test_hdr_white_is_shown_bright(tmp_path):
    tags = {"color_trc": 16, "color_primaries": 9, "colorspace": 9}
    frame = next(read_frames(write_planes(tmp_path / "a.mp4", [143, 143], 128, 128, **tags)))
    assert frame.image.min() > 175  # PQ's reference white, which taken as it stands is a grey of 148


def test_interlaced_frames_lose_their_combs_and_keep_their_times(tmp_path):
    frames = list(read_frames(write_planes(tmp_path / "a.mp4", [50, 200], 128, 128, {"flags": "+ildct"})))
    np.testing.assert_allclose([frame[2:] for frame in frames], [(number / 10, 0.1) for number in range(5)])
    assert np.ptp(frames[2].image[4:-4]) < 20


def test_a_trimmed_clip_shows_only_what_was_kept(tmp_path):
    path = write_clip(tmp_path / "a.mp4", greys(24), "mpeg4")
    content = bytearray(path.read_bytes())
    (clock,) = struct.unpack_from(">I", content, content.rindex(b"mdhd") + 16)
    entry = content.rindex(b"elst") + 12
    (length,) = struct.unpack_from(">I", content, entry)
    struct.pack_into(">Ii", content, entry, length * 8 // 24, clock)  # from 1.0 to 1.8 seconds
    path.write_bytes(content)
    frames = list(read_frames(path))
    assert (numbers(frames), frames[0].time) == (list(range(10, 18)), 0)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_longer_sound_is_no_damage(tmp_path, name):
    assert len(list(read_frames(write_clip(tmp_path / name, greys(5), "mpeg4", sound=3)))) == 5


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_a_cut_file_gives_its_good_frames_and_then_an_error(tmp_path, photo, name):
    path = write_clip(tmp_path / name, [photo] * 20, "ffv1", gop_size=1)
    assert stated_length(path) == 20
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    frames, error = read_until_error(read_frames(path))
    assert (10 < len(frames) < 15, error.startswith(f"{path}: cut short")) == (True, True)


@pytest.mark.parametrize(("codec", "lost"), [("mjpeg", 0), ("mjpeg", 4), ("mjpeg", 8), ("libx264", 4), ("libx264", 6)])
def test_reading_goes_on_behind_a_damaged_frame_and_reports_it(tmp_path, codec, lost):
    path = write_clip(tmp_path / "a.mov", greys(9), codec, gop_size=1)
    with av.open(path) as file:
        packet = list(file.demux())[lost]
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(b"\x7f" * packet.size)
    frames, error = read_until_error(read_frames(path))
    assert "damaged near frame" in error
    assert numbers(frames)[:6] == [number for number in range(9) if number != lost][:6]


def test_the_edges_that_a_container_hides_are_cropped(tmp_path):
    frame = np.pad(np.full((16, 24, 3), 200, np.uint8), [(8, 8), (12, 12), (0, 0)])
    path = write_clip(tmp_path / "a.mov", [frame], "rawvideo", pix_fmt="uyvy422")
    content = bytearray(path.read_bytes())
    struct.pack_into(">4I", content, content.rindex(b"clap") + 4, 24, 1, 16, 1)
    path.write_bytes(content)
    np.testing.assert_allclose(next(read_frames(path)).image, np.full((16, 24, 3), 200), atol=3)


def test_time_goes_on_where_recordings_were_joined(tmp_path):
    path = write_clip(tmp_path / "a.ts", greys(10))
    path.write_bytes(path.read_bytes() * 2)
    np.testing.assert_allclose([frame.time for frame in read_frames(path)], np.arange(20) / 10, atol=1e-3)


def test_a_recording_may_start_between_key_frames(tmp_path, photo):
    path = write_clip(tmp_path / "a.ts", [np.roll(photo, shift, axis=0) for shift in range(20)], gop_size=5)
    with av.open(path) as file:
        third = list(file.demux())[2].pos
    path.write_bytes(path.read_bytes()[third:])
    assert len(list(read_frames(path))) == 15


def test_a_second_video_track_is_mentioned(tmp_path):
    with av.open(write_clip(tmp_path / "a.mkv", greys(2))) as source, av.open(tmp_path / "b.mkv", "w") as both:
        tracks = [both.add_stream_from_template(source.streams[0]) for _ in range(2)]
        for track in tracks:
            with av.open(tmp_path / "a.mkv") as again:
                for packet in filter(lambda packet: packet.size, again.demux()):
                    packet.stream = track
                    both.mux(packet)
    with pytest.warns(SkippedWarning, match="2 video tracks"):
        assert numbers(read_frames(tmp_path / "b.mkv")) == [0, 1]


def playlist(path, *entries):
    lines = "".join(f"#EXTINF:1,\n{entry}\n" for entry in entries)
    path.write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n{lines}#EXT-X-ENDLIST\n")
    return path


def test_a_playlist_is_read_and_a_missing_part_is_named(tmp_path):
    write_clip(tmp_path / "a.ts", greys(10))
    assert len(list(read_frames(playlist(tmp_path / "a.m3u8", "a.ts", "a.ts")))) == 20
    assert "gone.ts: no such file" in read_until_error(read_frames(playlist(tmp_path / "a.m3u8", "a.ts", "gone.ts")))[1]


def test_a_playlist_opens_only_local_files(tmp_path):
    write_clip(tmp_path / "a.ts", greys(10))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/b.ts"
        frames = read_frames(playlist(tmp_path / "a.m3u8", "a.ts", url))
        assert f"{url}: only local files" in read_until_error(frames)[1]
        (tmp_path / "a.ffconcat").write_text(f"ffconcat version 1.0\nfile '{url}'\n")
        assert read_until_error(read_frames(tmp_path / "a.ffconcat"))[0] == []
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_camera_gives_its_newest_frame_and_says_when_it_stops(tmp_path, monkeypatch):
    path = write_clip(tmp_path / "a.avi", greys(20), "mjpeg")
    monkeypatch.setattr("yolo_cuda.media.ffmpeg.camera._open_device", lambda number: av.open(path))
    before, camera = set(threading.enumerate()), read_frames(3)
    first = next(camera)
    for grabber in set(threading.enumerate()) - before:
        grabber.join()
    rest, error = read_until_error(camera)
    assert (len(rest) <= 1, numbers([first, *rest])[-1], [first, *rest][-1].time) == (True, 19, pytest.approx(1.9))
    assert error.startswith("camera 3: stopped after")


def test_a_camera_that_is_not_there_is_named():
    assert read_until_error(read_frames(987))[1].startswith("camera 987: cannot be opened")


@pytest.mark.parametrize("name", ["a", "a.avi"])
def test_a_bare_run_of_jpegs_is_a_video_under_other_names_too(tmp_path, name):
    path = write_clip(tmp_path / "a.mjpeg", greys(4), "mjpeg").rename(tmp_path / name)
    assert (has_frames(path), numbers(read_frames(path))) == (True, [0, 1, 2, 3])
