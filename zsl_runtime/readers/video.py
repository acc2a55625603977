"""Frames of clips, cameras and network streams, through PyAV."""

import logging
import os
import re
import stat
import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from zsl_runtime.errors import InputError, import_optional
from zsl_runtime.readers.image_files import VIDEO_SUFFIXES
from zsl_runtime.utils.files import PathLike

log = logging.getLogger(__name__)

CAMERA_PREFIX = "camera:"
_TIMEOUT_SECONDS = 15
# Each holds its own frames. HLS, DASH, SDP and concat would open other files or addresses.
_FILE_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,h264,hevc,m4v,mjpeg,ivf,mxf,dv,yuv4mpegpipe"
)
_HTTP_OPTIONS = {"max_redirects": "0"}
_RTSP_OPTIONS = {"rtsp_transport": "tcp"}  # frames arrive on the connection to the named address
# Without "rtsp" among its protocols, an RTSP source cannot redirect.
_OPTIONS_BY_SCHEME = {
    "rtsp": {"protocol_whitelist": "tcp", **_RTSP_OPTIONS},
    "http": {"protocol_whitelist": "http,tcp", **_HTTP_OPTIONS},
    "https": {"protocol_whitelist": "https,tls,tcp", "tls_verify": "1", **_HTTP_OPTIONS},
    "tcp": {"protocol_whitelist": "tcp"},
    "udp": {"protocol_whitelist": "udp"},
}
_URL_PATTERN = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
_CREDENTIALS_PATTERN = re.compile(r"(?<=://)[^/]*@|(?<=pass=)[^&]*|(?<=password=)[^&]*")
_DEVICE_PATTERN = re.compile(r"/dev/(video\d+|v4l/.+)")
_FORMATS_WITH_DURATION = ("mov", "matroska", "avi")  # the others estimate it from the file's size
_MAX_MISSING_SECONDS = 0.25
_DEFAULT_FRAME_RATE = 25  # FFmpeg's
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
# By the signs of a, b, c and d of a display matrix, which maps (x, y) to (ax + cy, bx + dy).
_TRANSPOSITIONS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


class VideoFrame(NamedTuple):
    """A decoded frame, or the start of a damaged part of a clip.

    Attributes:
        number: The frame's index in its clip, from 0.
        time: Seconds since the first frame.
        picture: An `av.VideoFrame`; None if there is an error.
        error: Why the frames from this one on cannot be read.
    """

    number: int
    time: float
    picture: Any = None
    error: str | None = None

    def to_image(self) -> Image.Image:
        """Return the upright RGB image, or raise InputError if there is an `error`."""
        if self.error:
            raise InputError(self.error)
        picture = self.picture
        image = Image.fromarray(picture.to_ndarray(format="rgb24"))  # by its own matrix and range
        if (side_data := picture.side_data.get("DISPLAYMATRIX")) is None:
            return image
        matrix = np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]].astype(float)
        signs = np.rint(matrix / max(np.abs(matrix).max(), 1)).astype(int)
        transposition = _TRANSPOSITIONS.get(tuple(signs.tolist()))
        return image if transposition is None else image.transpose(transposition)


def is_stream_address(source: PathLike) -> bool:
    """Return whether `source` is a camera, a URL or a named pipe, which can be read only once."""
    name = os.fspath(source)
    with suppress(OSError, ValueError):
        mode = os.stat(name).st_mode
        is_video_pipe = stat.S_ISFIFO(mode) and Path(name).suffix.lower() in VIDEO_SUFFIXES
        return is_video_pipe or bool(_DEVICE_PATTERN.fullmatch(name))
    return bool(
        name.startswith(CAMERA_PREFIX) or _URL_PATTERN.match(name) or _DEVICE_PATTERN.match(name)
    )


def get_source_name(source: PathLike) -> str:
    """Return the name of `source` in records and messages: a URL has no user name or password."""
    name = os.fspath(source)
    return _CREDENTIALS_PATTERN.sub("", name) if _URL_PATTERN.match(name) else name


def _resolve_source(source: PathLike) -> tuple[str, str | None, dict[str, str]]:
    """Return FFmpeg's URL, format and options, with which it opens nothing but `source`."""
    name = os.fspath(source)
    if _DEVICE_PATTERN.fullmatch(name):
        return name, "v4l2", {}
    if name.startswith(CAMERA_PREFIX) and not os.path.exists(name):
        device = name.removeprefix(CAMERA_PREFIX)
        cameras = {
            "darwin": (device, "avfoundation", {"framerate": "30"}),
            "win32": (f"video={device}", "dshow", {}),
        }
        return cameras.get(sys.platform, (f"/dev/video{device}", "v4l2", {}))
    if not (match := _URL_PATTERN.match(name)):
        options = {"protocol_whitelist": "file", "format_whitelist": _FILE_FORMATS}
        return f"file:{name}", None, options
    if (scheme := match[1].lower()) not in _OPTIONS_BY_SCHEME:
        schemes = ", ".join(_OPTIONS_BY_SCHEME)
        raise InputError(f"{get_source_name(source)}: the URL scheme must be one of {schemes}.")
    options = {"format_whitelist": f"{_FILE_FORMATS},mpjpeg,rtsp", **_OPTIONS_BY_SCHEME[scheme]}
    return scheme + name[len(scheme) :], None, options


def import_av() -> Any:
    """Return PyAV, or raise a ZslError that names the extra."""
    return import_optional("av", "video", "Reading a video")


class VideoReader:
    """Decodes the main video stream of one source, once. It raises InputError if there is none.

    Args:
        source: A path, `camera:N` or a URL.
        threads: The decoder's threads.

    Attributes:
        name: See `get_source_name`.
        is_live: Whether frames arrive in real time, so that a slow consumer must drop some.
        frame_rate: Frames a second, on average.
    """

    def __init__(self, source: PathLike, threads: int = 1) -> None:
        self._av = import_av()
        self.name = get_source_name(source)
        is_stream = is_stream_address(source)
        url, format_name, options = _resolve_source(source)
        try:
            self._container = self._av.open(
                url,
                format=format_name,
                container_options=options,
                timeout=_TIMEOUT_SECONDS if is_stream else None,
            )
        except (self._av.FFmpegError, OSError, ValueError) as error:
            raise InputError(f"{self.name} cannot be read: {_describe_error(error)}.") from None
        self._stream = self._container.streams.best("video")
        if self._stream is None or self._stream.codec_context is None:
            self._container.close()
            raise InputError(f"{self.name} cannot be read: it has no video in a supported codec.")
        self.is_live = is_stream and not self._container.duration
        # A raw stream has no timestamps to average.
        is_raw = self._container.format.name in ("h264", "hevc")
        rate = (not is_raw and self._stream.average_rate) or self._stream.guessed_rate
        self.frame_rate = float(rate or _DEFAULT_FRAME_RATE)
        context = self._stream.codec_context
        context.thread_count = threads
        context.thread_type = "SLICE" if self.is_live else "AUTO"  # frame threads add latency
        if context.color_trc in _HDR_TRANSFERS:
            log.warning("%s is HDR, and is not tone-mapped. Record it in SDR.", self.name)

    def _is_truncated(self, end_time: float) -> bool:
        """Return whether the container declares more than the packets up to `end_time` seconds."""
        container = self._container
        if container.format.name.partition(",")[0] not in _FORMATS_WITH_DURATION:
            return False
        duration = (container.duration or 0) / self._av.time_base
        if container.format.name == "avi":  # FFmpeg shortens its duration in proportion
            duration = self._stream.frames / self.frame_rate
        return end_time < duration - max(_MAX_MISSING_SECONDS, 2 / self.frame_rate)

    def _decode_packet(self, packet: Any) -> list[Any]:
        """Return the pictures of `packet`, or the cause of an error. None flushes the decoder."""
        try:
            return self._stream.codec_context.decode(packet)
        except self._av.FFmpegError as error:
            return [_describe_error(error)]

    def _read_packet(self, packet: Any) -> list[Any]:
        """Return `_decode_packet` or, for a damaged packet, the earlier pictures and the cause."""
        if not packet.is_corrupt:
            return self._decode_packet(packet)
        pictures = self._decode_packet(None)
        self._stream.codec_context.flush_buffers()
        return [*pictures, "its data is incomplete"]

    def _decode_pictures(self) -> Iterator[Any]:
        """Yield each `av.VideoFrame` in display order, and a string for each decoding error."""
        end_time = 0.0
        cause = None
        try:
            for packet in self._container.demux():
                if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = (timestamp + (packet.duration or 0)) * packet.time_base
                    end_time = max(end_time, float(end))
                if packet.size and packet.stream.index == self._stream.index:
                    yield from self._read_packet(packet)
        except (self._av.FFmpegError, OSError) as error:
            cause = _describe_error(error)
        yield from self._decode_packet(None)
        if cause or self._is_truncated(end_time):
            yield cause or "it is truncated"

    def _number_frames(self) -> Iterator[VideoFrame]:
        """Yield the intact frames, and an error for each gap, which ends at a key frame."""
        number = -1
        time = -1 / self.frame_rate
        previous_timestamp = None
        is_damaged = False
        for picture in self._decode_pictures():
            if isinstance(picture, str) or picture.is_corrupt:
                # A live stream may be joined between two key frames.
                if not is_damaged and (number >= 0 or not self.is_live):
                    cause = picture if isinstance(picture, str) else "the frame is damaged"
                    yield self._create_error(number + 1, time + 1 / self.frame_rate, cause)
                is_damaged = True
            elif picture.key_frame or not is_damaged:
                # An AVI has no presentation times, and FFmpeg's guess is in decoding order.
                timestamp = picture.dts if self._container.format.name == "avi" else picture.pts
                elapsed = self._compute_interval(previous_timestamp, timestamp)
                previous_timestamp = timestamp
                number += max(round(elapsed * self.frame_rate), 1) if is_damaged else 1
                time += elapsed
                is_damaged = False
                yield VideoFrame(number, round(time, 6), picture)
        if number < 0 and (self.is_live or not is_damaged):
            yield self._create_error(0, 0, "it has no frame that can be decoded")

    def _compute_interval(self, start: int | None, end: int | None) -> float:
        """Return the seconds between timestamps; one frame's if they are missing or restart."""
        if start is None or end is None or end <= start:
            return 1 / self.frame_rate
        return float((end - start) * self._stream.time_base)

    def _create_error(self, number: int, time: float, cause: str) -> VideoFrame:
        message = f"{self.name} cannot be read at frame {number}: {cause}."
        return VideoFrame(number, round(time, 6), error=message)

    def read_frames(self, every: int = 1) -> Generator[VideoFrame, None, None]:
        """Yield the errors, and the frames whose number is a multiple of `every`. Then close."""
        with closing(self._container):
            yield from (
                frame for frame in self._number_frames() if frame.error or frame.number % every == 0
            )


def _describe_error(error: Exception) -> str:
    """Return the cause of a PyAV error. Its own text has the URL, which may have a password."""
    cause = getattr(error, "strerror", None) or type(error).__name__
    causes = {
        "Invalid argument": "it is not a supported video. Playlists and redirects are not followed",
        "Invalid data found when processing input": "it is damaged, or not a supported video",
        "Immediate exit requested": f"it sent nothing for {_TIMEOUT_SECONDS} seconds",
    }
    return causes.get(cause, cause)


def drop_late_frames(
    frames: Generator[VideoFrame, None, None],
) -> Generator[VideoFrame, None, None]:
    """Read `frames` in a thread as they arrive. Yield the newest each time, and every error."""
    condition = threading.Condition()
    pending: list[VideoFrame | Exception | None] = []  # None is the end
    is_stopped = threading.Event()

    def publish(item: VideoFrame | Exception | None) -> None:
        with condition:
            if isinstance(item, VideoFrame) and not item.error:
                pending[:] = [old for old in pending if getattr(old, "error", True)]
            pending.append(item)
            condition.notify()

    def read_all() -> None:
        try:
            with closing(frames):
                for frame in frames:
                    if is_stopped.is_set():
                        break
                    publish(frame)
        except Exception as error:  # raised in the consumer
            publish(error)
        publish(None)

    thread = threading.Thread(target=read_all, name="zsl-video", daemon=True)
    thread.start()
    try:
        while True:
            with condition:
                condition.wait_for(lambda: pending)
                item = pending.pop(0)
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        is_stopped.set()
        thread.join(timeout=1)  # releases a camera; a stalled source has its own timeout
