"""The one place that runs a policy, whatever its kind."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.adapters import ActionAdapter, ObservationAdapter, as_obs_batch
from worldmodels.data.batches import Batch
from worldmodels.data.masks import random_legal_actions
from worldmodels.data.spaces import as_batch, observed_row, one_row, single

SinglePolicy = Callable[[Any, bool, np.ndarray | None], Any]

_AHEAD = 4096  # sampling a space costs as much as a step of a small env, so random actions are drawn in blocks
_NAME = "The policy's action"


class RawAgent:
    """An SB3 agent that takes and gives the real env's own observations and actions.

    It undoes what `make_sb3_env` did to the spaces, and applies the `VecNormalize` that the agent was trained under.
    """

    def __init__(self, agent: Any, env: Any, normalizer: Any = None) -> None:
        """`env` is anything with the real spaces: the model, the data or the env. `normalizer` is a `VecNormalize`."""
        self.agent, self.normalizer = agent, normalizer or getattr(agent, "get_vec_normalize_env", lambda: None)()
        self.observations = ObservationAdapter.for_agent(env.observation_space, agent)
        self.actions, self._predict = ActionAdapter(env.action_space), _lenient(agent.predict)
        self._adapts_actions = self.actions.gives(getattr(agent, "action_space", self.actions.space))
        # SB3 saves no VecNormalize with an agent, but an on-policy one keeps this trace of it.
        trace = hasattr(agent, "rollout_buffer") and getattr(agent, "_last_original_obs", None) is not None
        if trace and self.normalizer is None:
            warnings.warn(
                "This agent was trained under VecNormalize, whose statistics its file does not hold. Load it with "
                "env=VecNormalize.load(...), or pass --vec-normalize on the command line.",
                stacklevel=2,
            )

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[Any, Any]:
        obs, is_single = as_obs_batch(self.observations.original, observation)
        obs = self.observations(obs)
        action, state = self._predict(
            obs if self.normalizer is None else self.normalizer.normalize_obs(obs),
            state=state,
            episode_start=episode_start,
            deterministic=deterministic,
            action_masks=action_masks,
        )
        if self._adapts_actions:
            action = self.actions(action)
        return (single(self.actions.original, action) if is_single else action), state


class PolicyRunner:
    """Runs a policy in the copies of an env, and keeps what the policy needs from one step to the next.

    `policy` is None for random legal actions, a callable for one observation, or anything with SB3's `predict`.
    `env` is anything with the two spaces: an env, a vector env, a model or a data set.
    """

    def __init__(self, policy: Any, env: Any, *, seed: int, deterministic: bool = True) -> None:
        if not (policy is None or hasattr(policy, "predict") or callable(policy)):
            raise TypeError(f"policy must be None, a callable obs -> action, or have SB3's predict; got {policy!r}.")
        self.observation_space, self.action_space = spaces_of(env)
        if all(hasattr(policy, name) for name in ("predict", "observation_space", "action_space")):
            policy = RawAgent(policy, self)
        self._policy, self._deterministic, self._rng = policy, deterministic, np.random.default_rng(seed)
        self._predict = _lenient(policy.predict) if hasattr(policy, "predict") else None
        agent = policy.agent if isinstance(policy, RawAgent) else policy
        self._noise = _Noise(agent) if getattr(agent, "use_sde", False) and not deterministic else None
        self._inputs: Batch = None  # the latest observation of every copy
        self._state: Any = None
        self._block: Batch = None
        self._unused = 0

    def __call__(
        self,
        obs: Batch,
        rows: np.ndarray | None = None,
        starts: np.ndarray | None = None,
        masks: np.ndarray | None = None,
    ) -> Batch:
        """An action for each row of `obs`. `starts` flags those that begin an episode; `masks` is bool (rows, k).

        The first call holds every copy. In later ones the mask `rows` may say which copies `obs` holds.
        A copy that was left out may come back only at the start of an episode.
        """
        count = batches.size(obs)
        if self._policy is None:
            return self._random(count) if masks is None else random_legal_actions(self.action_space, masks, self._rng)
        if self._predict is None:
            observations = (single(self.observation_space, obs, row) for row in range(count))
            action = batches.concatenate(one_row(self.action_space, self._policy(each)) for each in observations)
            return as_batch(self.action_space, action, _NAME)
        if rows is None and (self._inputs is None or batches.size(self._inputs) != count):
            self._state, starts = None, np.ones(count, bool)
        starts = np.zeros(count, bool) if starts is None else starts
        if rows is None or (self._state is None and self._noise is None):
            self._inputs = batches.copy(obs) if rows is None else self._inputs
            return self._predicted(obs, starts, masks)
        # Only the policy knows how its state is laid out, so the copies that were left out run along unseen.
        batches.put(self._inputs, rows, obs)
        masks = None if masks is None else _spread(masks, rows, True)
        return batches.take(self._predicted(self._inputs, _spread(starts, rows, False), masks), rows)

    def for_one_env(self) -> SinglePolicy:
        """`(obs, start, masks) -> action` in the env's own types, at no cost of batching where none is needed."""
        space, policy = self.action_space, self._policy
        if policy is None:
            draws = self._random_singles()
            return lambda obs, start, masks: next(draws) if masks is None else single(space, self(masks, masks=masks))
        if self._predict is None:
            return lambda obs, start, masks: single(space, as_batch(space, one_row(space, policy(obs)), _NAME))
        return lambda obs, start, masks: single(
            space, self(observed_row(self.observation_space, obs), starts=np.array([start]), masks=masks)
        )

    def _predicted(self, obs: Batch, starts: np.ndarray, masks: np.ndarray | None) -> Batch:
        assert self._predict is not None
        if self._noise is not None:
            self._noise.advance(starts)
        action, self._state = self._predict(
            obs, state=self._state, episode_start=starts, deterministic=self._deterministic, action_masks=masks
        )
        return as_batch(self.action_space, action, _NAME)

    def _random(self, count: int) -> Batch:
        if self._unused < count:
            self._unused = max(count, _AHEAD)
            self._block = random_actions(self.action_space, self._unused, self._rng)
        first = batches.size(self._block) - self._unused
        self._unused -= count
        return batches.take(self._block, slice(first, first + count))

    def _random_singles(self) -> Iterator[Any]:
        while True:
            block = random_actions(self.action_space, _AHEAD, self._rng)
            yield from (single(self.action_space, block, row) for row in range(_AHEAD))


class _Noise:
    """Redraws gSDE's noise when SB3 does: as each rollout begins, and every `sde_sample_freq` steps of it."""

    def __init__(self, agent: Any) -> None:
        self.network, self.every = getattr(agent, "policy", agent), getattr(agent, "sde_sample_freq", -1)
        self.length, self.by_episode = getattr(agent, "n_steps", 1), not hasattr(agent, "n_steps")
        if hasattr(agent, "train_freq"):
            self.length, self.by_episode = agent.train_freq.frequency, agent.train_freq.unit.value == "episode"
        self.steps = self.elapsed = self.copies = 0

    def advance(self, starts: np.ndarray) -> None:
        self.elapsed += int(starts.sum()) if self.by_episode else 1
        if self.elapsed >= self.length or self.copies != len(starts):
            self.steps, self.elapsed, self.copies = 0, 0, len(starts)
        if self.steps == 0 or (self.every > 0 and self.steps % self.every == 0):
            self.network.reset_noise(self.copies)
        self.steps += 1


def spaces_of(env: Any) -> tuple[gym.Space, gym.Space]:
    """The observation and action space of one copy."""
    prefix = "single_" if isinstance(env, gym.vector.VectorEnv) else ""
    return getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space")


def random_actions(space: Any, count: int, rng: np.random.Generator) -> Batch:
    """`count` draws of `space.sample()`, made in one call."""
    if isinstance(space, gym.spaces.Dict):
        return {key: random_actions(part, count, rng) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(random_actions(part, count, rng) for part in space)
    batched = gym.vector.utils.batch_space(copy.deepcopy(space), count)
    batched.seed(int(rng.integers(1 << 31)))
    return batched.sample().astype(space.dtype, copy=False)


def _lenient(predict: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """`predict`, passed only the keywords that it takes. Masks are no part of SB3's call, so it must name those."""
    parameters = inspect.signature(predict).parameters
    taken = set(parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        taken |= {"state", "episode_start", "deterministic"}

    def call(obs: Batch, **keywords: Any) -> tuple[Any, Any]:
        result = predict(obs, **{name: value for name, value in keywords.items() if name in taken})
        if not isinstance(result, tuple | list):
            raise TypeError("The policy's predict must return (actions, state), as in SB3. Return (actions, None).")
        return result[0], result[1] if "state" in taken and len(result) > 1 else None

    return call


def _spread(values: np.ndarray, rows: np.ndarray, fill: bool) -> np.ndarray:
    spread = np.full((len(rows), *values.shape[1:]), fill)
    spread[rows] = values
    return spread
