"""Clips as editors and encoders really write them."""

import os
import struct
import sys

import cv2
import numpy as np
import pytest
from helpers import assert_same
from PIL import Image

import worldmodels as wm

PLACES = ([None] * 2 + [10, 20, 30, 40, 50] + [None] * 28) * 5


def frames():
    pictures = np.full((len(PLACES), 48, 64), 80, np.uint8)
    for picture, place in zip(pictures, PLACES, strict=True):
        if place:
            picture[20:28, place : place + 8] = 230
    return pictures


def write(path):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"mp4v"), 25, (64, 48))
    for frame in frames():
        writer.write(np.dstack([frame] * 3))
    writer.release()
    return bytearray(path.read_bytes())


def test_a_held_frame_counts_for_as_long_as_it_is_shown(tmp_path):
    first, *rest = pictures = list(map(Image.fromarray, frames()))
    first.save(tmp_path / "clip.gif", save_all=True, append_images=rest, duration=40)
    with Image.open(tmp_path / "clip.gif") as clip:
        assert clip.n_frames == 31  # Pillow merges equal frames
    for index, picture in enumerate(pictures):
        picture.save(tmp_path / f"{index}.png")
    data = wm.read_video(tmp_path / "clip.gif")
    assert data.terminated.sum() == 5
    assert_same(data.next_obs, wm.read_video(tmp_path).next_obs)


def test_an_mp4_that_is_trimmed_by_its_edit_list(tmp_path):
    content = write(tmp_path / "clip.mp4")
    struct.pack_into(">I", content, content.rindex(b"elst") + 12, 4000)  # show four of its seven seconds
    (tmp_path / "clip.mp4").write_bytes(content)
    assert wm.read_video(tmp_path / "clip.mp4").is_start.sum() == 3


def test_a_clip_that_lasts_longer_than_its_picture_is_read_unless_it_is_cut(tmp_path):
    path = tmp_path / "clip.mkv"
    content = write(path)
    struct.pack_into(">d", content, content.index(b"\x44\x89\x88") + 3, 15_000)  # as a longer sound track makes it
    path.write_bytes(content)
    assert cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT) > 2 * len(PLACES)
    assert wm.read_video(path).is_start.sum() == 5
    path.write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(ValueError, match=r"clip\.mkv is cut off"):
        wm.read_video(path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_name_that_is_not_utf_8_is_refused(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.mp4")
    path.write_bytes(write(tmp_path / "clip.mp4"))
    with pytest.raises(ValueError, match=r"caf.*not UTF-8.*Rename"):
        wm.read_video(path)
