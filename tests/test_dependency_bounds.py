"""What older releases of our dependencies get wrong in silence."""

import gzip
import struct

import cv2
import numpy as np
import pytest

import worldmodels as wm


@pytest.mark.parametrize("rows", [2_000, 200_000])
def test_a_cut_gzip_is_refused(tmp_path, rows):
    text = "x\n" + "".join(f"{value:.6f}\n" for value in np.random.default_rng(0).random(rows))
    whole = gzip.compress(text.encode(), compresslevel=1)
    (tmp_path / "cut.csv.gz").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ValueError, match=r"Cannot read .*cut\.csv\.gz"):
        wm.read_table(tmp_path / "cut.csv.gz", obs=["x"])


def test_a_clip_is_turned_as_its_header_says(tmp_path):
    stored, turned = tmp_path / "stored.mp4", tmp_path / "turned.mp4"
    writer = cv2.VideoWriter(str(stored), cv2.VideoWriter.fourcc(*"mp4v"), 30, (64, 64))
    for left in [4] * 10 + list(range(4, 52, 4)) + [52] * 10:
        frame = np.zeros((64, 64, 3), np.uint8)
        frame[8:16, left : left + 8] = 255
        writer.write(frame)
    writer.release()
    # A phone held upright records a quarter turn in the matrix of the track header (ISO/IEC 14496-12).
    content = bytearray(stored.read_bytes())
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)
    turned.write_bytes(content)
    np.testing.assert_array_equal(wm.read_video(turned).obs, np.rot90(wm.read_video(stored).obs, -1, axes=(1, 2)))
