import cv2
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same, check_both, fit, rng
from PIL import Image

import worldmodels as wm
from worldmodels.benchmarks import marble
from worldmodels.benchmarks.tracker import Tracker
from worldmodels.envs import marble as marble_env
from worldmodels.envs.marble_scene import MarbleScene
from worldmodels.fitting import SmallDataWarning
from worldmodels.nets.autoencoder import Autoencoder

SCENE = MarbleScene(passes=80)
PASS = [None] * 5 + [10, 20, 30, 40, 50] + [None] * 5


def frames_of(places):
    """A bright square on a noisy floor, at each of the given columns."""
    frames = rng().normal(80, 2, (len(places), 48, 64)).astype(np.uint8)
    for frame, place in zip(frames, places, strict=True):
        if place is not None:
            frame[20:28, place : place + 8] = 230
    return frames


def write(path, frames):
    if not path.suffix:
        path.mkdir()
        for index, frame in enumerate(frames):
            Image.fromarray(frame).save(path / f"frame{index}.png")
    elif path.suffix == ".gif":
        Image.fromarray(frames[0]).save(path, save_all=True, append_images=list(map(Image.fromarray, frames[1:])))
    else:
        writer = cv2.VideoWriter(
            str(path), cv2.VideoWriter_fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v")), 30, (64, 48)
        )
        for frame in frames:
            writer.write(np.dstack([frame] * 3))
        writer.release()
    return path


def places_in(frames):
    return [int((frame[24] > 160).argmax()) or None for frame in frames]


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "simulated.mp4"
    SCENE.film(path)
    return path


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mov", "clip.avi", "clip.gif", "földer"])
def test_idle_frames_are_dropped_and_each_motion_is_an_episode(tmp_path, name):
    data = wm.read_video(write(tmp_path / name, frames_of(PASS + PASS[:8])), size=(48, 64))
    assert data.observation_space == gym.spaces.Box(0, 255, (48, 64, 2), np.uint8)
    assert places_in(data.next_obs[..., 1]) == [20, 30, 40, 50, None, 20, 30]
    assert_same(data.obs[..., 1], data.next_obs[..., 0])
    assert (np.flatnonzero(data.terminated).tolist(), np.flatnonzero(data.truncated).tolist()) == ([4], [6])
    assert "kept 11 of 23 frames in 2 episode(s)" in str(data)


def test_frames_are_never_joined_between_clips_or_across_missing_files(tmp_path):
    clips = [write(tmp_path / name, frames_of(range(4, 52, 4))) for name in ("a.avi", "b")]
    (tmp_path / "b" / "frame6.png").unlink()
    data = wm.read_video(clips, size=(48, 64))
    assert set(np.subtract(places_in(data.next_obs[..., 1]), places_in(data.obs[..., 1]))) == {4}
    assert np.bincount(data.episode).tolist() == [10, 4, 3]


def test_stride_history_crop_and_mask(tmp_path):
    frames = frames_of(range(4, 52, 4))
    path = write(tmp_path / "clip", frames)
    data = wm.read_video(path, stride=2, history=3, crop=(0, 8, 64, 32), size=(32, 64))
    assert_same(data.obs[0], np.moveaxis(frames[0:6:2, 8:40], 0, 2))
    with pytest.raises(ValueError, match="static"):
        wm.read_video(path, mask=[[1], [0], [1]])
    with pytest.raises(ValueError, match="does not lie inside"):
        wm.read_video(path, crop=(0, 0, 65, 10))
    with pytest.raises(ValueError, match="static"):
        wm.read_video(path, threshold=200)


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".gif"])
def test_bad_videos_name_the_file_and_the_cause(tmp_path, suffix):
    cut = write(tmp_path / f"cut{suffix}", frames_of(PASS * 4))
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size * 2 // 3])
    cases = {
        cut: "cut off",
        write(tmp_path / f"still{suffix}", frames_of([30] * 40)): "static",
        write(tmp_path / f"short{suffix}", frames_of([10, 20])): "too short",
    }
    for path, cause in cases.items():
        with pytest.raises(ValueError, match=f"{path.name}.*{cause}"):
            wm.read_video(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        wm.read_video(tmp_path / f"absent{suffix}")


def test_the_marble_env_replays_labelled_simulated_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(marble_env.platformdirs, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(marble_env, "MarbleScene", lambda: MarbleScene(passes=3))
    env = gym.make("SGANMarble-v0", render_mode="rgb_array")
    check_both(env)
    assert env.reset()[1] == {"simulated": True}
    data = wm.collect(env, 100, seed=0)
    assert (data.description.frames, data.description.source, data.terminated.sum()) == (2, "simulated footage", 3)
    assert [path.name.startswith("simulated") for path in tmp_path.iterdir()] == [True]


def test_the_tracker_agrees_with_the_physics_and_rejects_broken_passes(footage):
    data = wm.read_video(footage)
    tracker, passes = Tracker(SCENE, data.obs[..., -1]), marble.real_passes(data)
    truth = ["up" if path[np.abs(path[:, 0] - 0.5).argmin(), 1] < 0.5 else "down" for path in SCENE.paths()]
    assert [tracker.judge(*episode).direction for episode in passes] == truth

    up, down = (passes[truth.index(way)][0] for way in ("up", "down"))
    empty = tracker.background.astype(np.uint8)[None]
    straight = np.repeat(empty, 17, axis=0)
    for index, frame in enumerate(straight):
        cv2.circle(frame, (4 * index, 32), 3, 30, -1)
    broken = {
        "it jumped": np.concatenate([up[:14], down[14:]]),
        "more than one marble": np.minimum(up[:22], down[:22]),
        "the marble vanished": np.concatenate([up[:10], empty, up[11:]]),
        "it did not cross the picture": up[:15],
        "it went through the pillar": straight,
    }
    assert {reason: tracker.judge(frames, True).reason for reason, frames in broken.items()} == {r: r for r in broken}
    assert tracker.judge(up, False).direction == "invalid"


@pytest.mark.slow
def test_imagined_marbles_are_sharp_and_go_both_ways(footage):
    data = wm.read_video(footage)
    model, tracker = fit(data, "density", autoencoder_steps=800), Tracker(SCENE, data.obs[..., -1])
    verdicts = [tracker.judge(*p) for p in marble.imagined_passes(model, data.obs[:1].repeat(100, axis=0), rng())]
    valid = [verdict for verdict in verdicts if verdict.direction != "invalid"]
    assert len(valid) > 60
    assert {verdict.direction for verdict in valid} == {"up", "down"}
    assert np.mean([verdict.contrast for verdict in valid]) > 0.8 * tracker.judge(*marble.real_passes(data)[0]).contrast


@pytest.mark.parametrize(("family", "recipe"), [("sgan", "fast"), ("deterministic", "fast"), ("gp-wgan", "paper")])
def test_only_the_new_frame_is_predicted(footage, family, recipe):
    data = wm.read_video(footage, size=24, history=3)[:200]
    model = fit(data, family, recipe=recipe, steps=1, autoencoder_steps=4).with_task(unknown="flag")
    assert_same(model.sample(data.obs, data.action, rng()).next_obs[..., :2], data.obs[..., 1:])
    check_both(wm.LearnedTransitionEnv(model))


@pytest.mark.parametrize(
    "arrange", [lambda f: f, lambda f: np.moveaxis(f, 3, 1), lambda f: np.stack([f[:-1], f[1:]], axis=1)]
)
def test_colour_frames_in_any_arrangement(arrange):
    colour = frames_of([4, 14, 24, 34, 44, 54] * 15)[:, ::2, ::2, None] * np.array(
        [1, 0.5, 0.1], np.float32
    ) + rng().random((90, 24, 32, 3), "f")
    frames = arrange(colour)
    data = wm.Transitions.from_arrays(obs=frames[:-1], next_obs=frames[1:])
    drawn = fit(data, steps=150, autoencoder_steps=150).sample(data.obs, data.action, rng()).next_obs
    assert np.square(drawn - data.next_obs).mean() < 0.2 * np.square(data.obs - data.next_obs).mean()


def test_the_authors_clip_has_one_pass(public_data):
    data = wm.read_video(public_data / "marble_single3.gif")
    assert data.terminated.tolist() == [False] * 5 + [True]


@pytest.mark.slow
def test_the_papers_64_pairs_give_marbles_on_both_sides(public_data):
    pairs = np.load(public_data / "marble_pairs.npz")
    data = wm.Transitions.from_arrays(obs=pairs["observations"], next_obs=pairs["next_observations"])
    with pytest.warns(SmallDataWarning, match="too few to score"):
        model = wm.fit(data, seed=0, progress=False, autoencoder_steps=1000)
    drawn = model.sample(data.obs.repeat(4, axis=0), np.zeros(256, int), rng()).next_obs
    darkening = (data.obs.repeat(4, axis=0).astype(int) - drawn)[:, :, 16:48]
    assert ((darkening[:, :28] > 60).sum(axis=(1, 2)) > 15).mean() > 0.05
    assert ((darkening[:, 36:] > 60).sum(axis=(1, 2)) > 15).mean() > 0.05


def test_ctrl_c_in_the_autoencoder_keeps_its_steps(footage, monkeypatch, tmp_path):
    data, taken, original = wm.read_video(footage, size=24)[:200], [], Autoencoder.decode_rest

    def counted(network, latents):
        if torch.is_grad_enabled():  # a training step, and not a check of the score
            taken.append(network.background.clone())
            if len(taken) == 6:
                raise KeyboardInterrupt
        return original(network, latents)

    monkeypatch.setattr(Autoencoder, "decode_rest", counted)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(data, "density", steps=1, autoencoder_steps=10)
    caught.value.partial.save(tmp_path / "partial")
    assert caught.value.partial.dynamics.trainers["autoencoder 0"].schedule["step"] == 5
    model = fit(data, init=tmp_path / "partial", steps=1, autoencoder_steps=10)
    assert (len(taken), model.dynamics.trainers["autoencoder 0"].schedule) == (11, None)
    assert taken[0].equal(taken[-1])
