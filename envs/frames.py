"""A video file or a folder of pictures, as streams of small grey frames."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

PICTURE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp"}
_FRAMES_AFTER_DAMAGE = 1000
Frames = Iterator[tuple[float, np.ndarray]]  # each with the time at which it is shown
Stream = Callable[[], Frames]  # each call plays an unbroken run of frames from its start


def opencv() -> Any:
    try:
        import cv2
    except ImportError as error:
        raise ImportError(
            f"Video needs OpenCV, which did not load ({error}). On a server without libGL, run: "
            "pip uninstall -y opencv-python && pip install opencv-python-headless"
        ) from error
    return cv2


@dataclass(frozen=True, kw_only=True, eq=False)
class Framing:
    size: int | tuple[int, int] = 64  # of the frames that come out: one side, or (height, width)
    stride: int = 1  # use every stride-th frame
    crop: tuple[int, int, int, int] | None = None  # (left, top, width, height) in the video's own pixels
    mask: np.ndarray | str | Path | None = None  # over the whole frame, at any resolution; zero or black is blanked

    def __post_init__(self) -> None:
        if min(*self.shape, self.stride) < 1:
            raise ValueError(f"size and stride must be at least 1, got {self.size} and {self.stride}.")

    @property
    def shape(self) -> tuple[int, int]:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def streams(self, path: Path) -> list[Stream]:
        if path.is_dir():
            return [partial(self._play_pictures, files) for files in _numbered_runs(path)]
        if not path.is_file():
            raise FileNotFoundError(f"There is no video at {path}. Check the path.")
        if re.search(r"[\ud800-\udfff]", str(path.resolve())):  # OpenCV would crash
            raise ValueError(f"The path {str(path.resolve())!a} is not UTF-8, which OpenCV needs. Rename it.")
        return [partial(self._play_video, path)]

    def _play_video(self, path: Path) -> Frames:
        cv2 = opencv()
        capture = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG)
        times: list[float] = []
        try:
            declared, rate = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
            while capture.grab():
                times.append(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
                if (len(times) - 1) % self.stride == 0:
                    frame = self._prepare(cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2GRAY), path)
                    yield times[-1], frame
            # A declared length may be an estimate, or count frames that a trim hides, so alone it proves nothing.
            short = len(times) < 0.98 * declared - 2
            damaged = short and any(capture.grab() for _ in range(_FRAMES_AFTER_DAMAGE))
        finally:
            capture.release()
        if not times:
            raise ValueError(f"{path} has no readable frames: it is cut off, damaged or not a video. Export it again.")
        if damaged or ((short or path.suffix.lower() == ".gif") and not _is_whole(path)):
            raise ValueError(f"{path} is cut off or damaged: it stops after {len(times):,} frames. Copy it again.")
        if len(times) == declared > 1 and rate > 0:
            usual = float(np.median(np.diff(times)))
            if (end := declared / rate - usual) > times[-1] + 2 * self.stride * usual:  # the last frame is held
                yield end, frame

    def _play_pictures(self, files: list[Path]) -> Frames:
        for index, file in enumerate(files[:: self.stride]):
            yield index, self._prepare(_read_picture(file), file)

    def _prepare(self, frame: np.ndarray, path: Path) -> np.ndarray:
        cv2, (height, width) = opencv(), frame.shape
        if self._mask is not None:
            frame = frame * cv2.resize(self._mask, (width, height), interpolation=cv2.INTER_NEAREST)
        if self.crop is not None:
            left, top, across, down = self.crop
            if not (0 <= left < left + across <= width and 0 <= top < top + down <= height):
                raise ValueError(
                    f"crop {self.crop} does not lie inside {path}, which is {width}×{height}. "
                    "Give (left, top, width, height) in its pixels."
                )
            frame = frame[top : top + down, left : left + across]
        resized: np.ndarray = cv2.resize(frame, self.shape[::-1], interpolation=cv2.INTER_AREA)
        return resized

    @cached_property
    def _mask(self) -> np.ndarray | None:
        if self.mask is None:
            return None
        mask = _read_picture(Path(self.mask)) > 127 if isinstance(self.mask, str | Path) else np.asarray(self.mask) != 0
        if mask.ndim != 2:
            raise ValueError(f"mask must be a plane of (height, width), got the shape {mask.shape}.")
        return mask.astype(np.uint8)


def _read_picture(path: Path) -> np.ndarray:
    cv2, content = opencv(), np.fromfile(path, np.uint8)
    picture: np.ndarray | None = cv2.imdecode(content, cv2.IMREAD_GRAYSCALE) if len(content) else None
    if picture is None:
        raise ValueError(f"{path} is cut off, damaged or not a picture. Replace or remove it.")
    return picture


def _is_whole(path: Path) -> bool:
    """Whether a GIF, AVI, Matroska or MP4 file is as long as it says. No other kind can show that it is."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(128)
        if head.startswith(b"GIF"):
            file.seek(max(0, size - 64))
            return file.read().rstrip(b"\x00\r\n").endswith(b"\x00;")
        if head.startswith(b"\x1aE\xdf\xa3"):
            segment = head.partition(b"\x18S\x80g")[2]  # its length comes next, and its first set bit gives the width
            width = 9 - int.from_bytes(segment[:1]).bit_length()
            return len(head) - len(segment) + width + int.from_bytes(segment[:width]) % (1 << 7 * width) <= size
        end = 0
        while end < size:  # AVI and MP4 are rows of chunks, each of which begins with its length
            file.seek(end)
            chunk = file.read(16)
            if chunk.startswith(b"RIFF"):
                end += 8 + int.from_bytes(chunk[4:8], "little")
            elif chunk[4:8].isalpha():
                length = int.from_bytes(chunk[:4])
                end += max(8, int.from_bytes(chunk[8:]) if length == 1 else length or size - end)
            else:
                return False
        return end == size


def _numbered_runs(folder: Path) -> list[list[Path]]:
    """The folder's pictures in the order of their numbers, split where the name changes or numbers are missing."""

    def place(file: Path) -> tuple[list[Any], int]:
        parts: list[Any] = re.split(r"(\d+)", file.stem)
        parts[1::2] = map(int, parts[1::2])
        return (parts[:-2], parts[-2]) if len(parts) > 1 else ([], 0)

    pictures = (file for file in folder.iterdir() if file.suffix.lower() in PICTURE_SUFFIXES and file.name[0] != ".")
    files = sorted(pictures, key=lambda file: (place(file), file.name))
    if not files:
        raise ValueError(f"{folder} holds no pictures ({', '.join(sorted(PICTURE_SUFFIXES))}). Check the path.")
    names, numbers = zip(*map(place, files), strict=True)
    steps = np.diff(numbers)
    usual = np.median(steps[steps > 0]) if (steps > 0).any() else 0
    runs = [[files[0]]]
    for index, step in enumerate(steps, 1):
        if names[index] != names[index - 1] or step > 1.5 * usual:
            runs.append([])
        runs[-1].append(files[index])
    return runs
