import http.server
import os
import threading
import time

import numpy as np
import pytest

from tests.support.cameras import FRAME_RATE, GREEN, create_mosaic, create_patch, write_clip
from zsl_runtime import InputError
from zsl_runtime.readers.video import (
    VideoFrame,
    VideoReader,
    drop_late_frames,
    get_source_name,
    is_stream_address,
)

av = pytest.importorskip("av")

FRAMES = [create_patch((8 * index, 128, 128), index, (48, 64)) for index in range(30)]


def read_frames(source, every=1, threads=1):
    return list(VideoReader(source, threads).read_frames(every))


def identify_frame(frame):
    """Return the index in `FRAMES` of a decoded frame."""
    return round(np.asarray(frame.to_image())[..., 0].mean() / 8 - 0.1)


@pytest.fixture
def http_server():
    """A server on loopback that answers each path in its `responses`, and records all `paths`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):  # noqa: N802
            server.paths.append(self.path)
            status, headers, body = server.responses.get(self.path, (404, {}, b""))
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        server.responses = {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264", "a:%d.mov"])
def test_reader_numbers_frames_from_zero(tmp_path, name):
    path = write_clip(tmp_path / f"clip{os.path.splitext(name)[1]}", FRAMES).rename(tmp_path / name)
    frames = read_frames(path, every=4)
    assert [frame.number for frame in frames] == list(range(0, 30, 4))
    assert list(map(identify_frame, frames)) == list(range(0, 30, 4))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(0, 30, 4) / FRAME_RATE)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_frame_follows_display_matrix(tmp_path, degrees, is_mirrored):
    path = write_clip(
        tmp_path / "clip.mp4",
        [create_mosaic()],
        configure=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored),
    )
    expected = np.rot90(create_mosaic(), degrees // 90)
    expected = expected[:, ::-1] if is_mirrored else expected
    (frame,) = read_frames(path)
    assert np.abs(np.asarray(frame.to_image(), int) - expected).mean() < 15


@pytest.mark.parametrize(("color_range", "range_id"), [("MPEG", 1), ("JPEG", 2)])
@pytest.mark.parametrize(("matrix", "matrix_id"), [("ITU601", 6), ("ITU709", 1)])
def test_frame_follows_color_matrix_and_range(tmp_path, matrix, matrix_id, color_range, range_id):
    def tag_stream(stream):
        stream.codec_context.colorspace = matrix_id
        stream.codec_context.color_range = range_id

    path = write_clip(
        tmp_path / "clip.mp4",
        [np.full((32, 32, 3), GREEN, np.uint8)],
        configure=tag_stream,
        dst_colorspace=matrix,
        dst_color_range=color_range,
    )
    (frame,) = read_frames(path)
    np.testing.assert_allclose(frame.to_image().getpixel((16, 16)), GREEN, atol=4)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_truncated_clip_keeps_earlier_frames(tmp_path, suffix, threads):
    path = write_clip(tmp_path / f"clip{suffix}", FRAMES)
    with av.open(path) as container:
        packet = list(container.demux())[20]
    path.write_bytes(path.read_bytes()[: packet.pos + packet.size // 2])
    *frames, last = read_frames(path, threads=threads)
    assert 17 <= len(frames) <= 20
    assert list(map(identify_frame, frames)) == list(range(len(frames)))
    assert f"cannot be read at frame {len(frames)}" in last.error


@pytest.mark.parametrize("threads", [1, 3])
def test_damaged_clip_continues_at_next_key_frame(tmp_path, threads):
    path = write_clip(tmp_path / "clip.mp4", FRAMES)
    with av.open(path) as container:
        packet = list(container.demux())[10]
    content = bytearray(path.read_bytes())
    content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(content)
    frames = read_frames(path, threads=threads)
    intact_frames = [frame for frame in frames if not frame.error]
    numbers = [frame.number for frame in intact_frames]
    assert len(frames) == len(intact_frames) + 1
    assert numbers == list(map(identify_frame, intact_frames))
    assert {*range(8), *range(15, 30)} <= set(numbers) <= {*range(10), *range(15, 30)}


@pytest.mark.parametrize("content", [b"", b"not a video" * 99, None])
def test_reader_rejects_file_without_video(tmp_path, content):
    if content is not None:
        (tmp_path / "clip.mp4").write_bytes(content)
    with pytest.raises(InputError, match=r"clip\.mp4 cannot be read"):
        VideoReader(tmp_path / "clip.mp4")


def test_reader_follows_no_playlist_or_redirect(tmp_path, http_server):
    segment = write_clip(tmp_path / "segment.ts", FRAMES)
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{http_server.url}/segment.ts\n"
    (tmp_path / "list.m3u8").write_text(playlist)
    (tmp_path / "concat.mp4").write_text("ffconcat version 1.0\nfile segment.ts\n")
    http_server.responses = {
        "/segment.ts": (200, {}, segment.read_bytes()),
        "/list.m3u8": (200, {}, playlist.encode()),
        "/moved.ts": (302, {"Location": f"{http_server.url}/segment.ts"}, b""),
    }
    urls = [f"{http_server.url}/list.m3u8", f"{http_server.url}/moved.ts"]
    for source in [tmp_path / "list.m3u8", tmp_path / "concat.mp4", *urls]:
        with pytest.raises(InputError, match="cannot be read"):
            VideoReader(source)
    assert "/segment.ts" not in http_server.paths


def test_reader_opens_named_url_and_hides_its_password(tmp_path, http_server):
    content = write_clip(tmp_path / "clip.mp4", FRAMES).read_bytes()
    http_server.responses["/clip.mp4"] = (200, {}, content)
    url = http_server.url.replace("//", "//user:secret@")
    reader = VideoReader(f"{url}/clip.mp4")
    assert (reader.name, reader.is_live) == (f"{http_server.url}/clip.mp4", False)
    assert len(list(reader.read_frames())) == len(FRAMES)
    with pytest.raises(InputError, match="404") as error:
        VideoReader(f"{url}/absent.mp4")
    assert "secret" not in str(error.value)


def test_stream_addresses_are_recognized():
    assert all(map(is_stream_address, ["camera:0", "/dev/video99", "rtsp://camera.invalid/a"]))
    assert not any(map(is_stream_address, ["clip.mp4", "C://clip.mp4", "-", "/dev/stdin"]))
    assert get_source_name("http://a.invalid/?password=x&b=1") == "http://a.invalid/?password=&b=1"


def test_drop_late_frames_yields_newest_frame_and_every_error():
    is_consumed = threading.Event()
    is_finished = threading.Event()

    def generate_frames():
        yield VideoFrame(0, 0)
        is_consumed.wait(10)
        yield from (VideoFrame(number, 0, error="x" * (number == 5)) for number in range(1, 100))
        is_finished.set()

    frames = drop_late_frames(generate_frames())
    assert next(frames).number == 0
    is_consumed.set()
    assert is_finished.wait(10)
    assert [frame.number for frame in frames] == [5, 99]


def test_drop_late_frames_closes_its_source():
    is_closed = threading.Event()

    def generate_frames():
        try:
            while True:
                yield VideoFrame(0, 0)
                time.sleep(0.001)
        finally:
            is_closed.set()

    frames = drop_late_frames(generate_frames())
    next(frames)
    frames.close()
    assert is_closed.wait(10)
