"""Acting on a model's published policies, with no round trip a step."""

import logging
import math
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tdstream.data.numbers import Array, as_table
from tdstream.data.schema import Schema
from tdstream.errors import InputError, NoEstimateError, NotFoundError, TdstreamError
from tdstream.estimators.estimate import Policy
from tdstream.service.publishing.subscription import Subscription
from tdstream.service.publishing.trials import Trials
from tdstream.store.estimates import News
from tdstream.store.leases import attend
from tdstream.store.returns import Returns
from tdstream.store.shard import Shard

log = logging.getLogger(__name__)

WAIT_SECONDS, SOLVE_SECONDS = 0.5, 300.0
FIRST_ROUND, ROUND_SHARE = 2000, 0.25  # the steps between waits: so many, or this share of the policy's samples
TRIAL_SHARE = 0.5  # of the episodes
_FEW_TRIES = 5
LONG_EPISODE = 1000  # a greedy episode may never end, so it is judged after this many steps more than the longest
# Random steps cancel out, so an action is held. Dabney, Ostrovski and Barreto's εz-greedy has such long-tailed lengths.
_HOLDS = np.arange(1, 101)
_HOLD_CHANCES = _HOLDS**-1.5 / (_HOLDS**-1.5).sum()
_MEAN_HOLD = float(_HOLDS @ _HOLD_CHANCES)


@dataclass(slots=True)
class _Episode:
    on_trial: Policy | None = None  # which it follows with no random action; otherwise it explores
    steps: int = 0
    realised: float = 0.0
    is_over: bool = False
    held: int = 0
    steps_held: int = 0  # still to come


class Follower:
    """Call it with states to get ε-greedy actions. It acts at random until there is a policy, and keeps the last one
    while the server is away.

    Once it is told of rewards and endings through `observe`, it holds its random actions, and tries each policy on
    whole greedy episodes.
    """

    def __init__(
        self,
        subscription: Subscription,
        first: Shard,
        model_id: str,
        schema: Schema,
        epsilon: float,
        seed: int | None,
        wait: bool,
    ) -> None:
        if not 0 <= epsilon <= 1:
            raise InputError(f"epsilon must lie between 0 and 1, got {epsilon}")
        self.epsilon = epsilon
        self.policy: Policy | None = None
        self._subscription, self._first, self._schema = subscription, first, schema
        self._trials = Trials(Returns(first, model_id))
        self._episodes: list[_Episode] = []  # one for each lane
        self._begun: dict[int, deque[_Episode]] = {}  # by version: the trials whose returns are not yet recorded
        self._waits, self._steps_since_wait, self._longest = wait, 0, 0
        self._is_lost = False  # nothing has ended, and every trial has returned the same
        self._random = np.random.default_rng(seed)
        self._closed = threading.Event()
        self._refresh()
        threading.Thread(target=self._listen, name="tdstream-follow", daemon=True).start()

    def __call__(self, states: Any) -> Array:
        """One action a state; one state alone counts as a batch of one."""
        states = self._schema.check_states(states)
        if self._waits:
            self._keep_pace(len(states))
        policy, choices = self.policy, self._schema.actions or 1
        if len(states) == len(self._episodes):
            return self._in_episodes(states, policy)
        if policy is None:
            return self._random.integers(choices, size=len(states))
        actions = policy.greedy(states)
        exploring = np.flatnonzero(self._random.random(len(actions)) < self.epsilon)
        if len(exploring):
            actions[exploring] = self._random.integers(choices, size=len(exploring))
        return actions

    def observe(self, rewards: Any, ended: Any) -> None:
        """Each lane's reward for the last step, and whether that step terminated or truncated its episode."""
        ended = np.atleast_1d(ended)
        rewards = np.asarray(rewards, float).reshape(len(ended), -1)[:, 0]
        if len(ended) != len(self._episodes):
            self._episodes, self._begun = [_Episode() for _ in ended], {}
        for lane, (episode, reward, is_over) in enumerate(zip(self._episodes, rewards.tolist(), ended, strict=True)):
            episode.steps += 1
            episode.realised += reward
            if is_over:
                self._longest = max(self._longest, episode.steps)
            if is_over or (episode.on_trial and episode.steps > self._longest + LONG_EPISODE):
                self._replace(lane, self._new_episode() if is_over else _Episode())

    def cut(self, lanes: Any) -> None:
        """These lanes, given as a mask, were reset in mid-episode, which ends it as a time limit would."""
        for lane in np.flatnonzero(lanes).tolist() if np.size(lanes) == len(self._episodes) else ():
            self._replace(lane, self._new_episode())

    def _replace(self, lane: int, episode: _Episode) -> None:
        """A version's returns count in the order in which their episodes began, since the short ones end first."""
        over, self._episodes[lane] = self._episodes[lane], episode
        if episode.on_trial:
            self._begun.setdefault(episode.on_trial.version, deque()).append(episode)
        if over.on_trial:
            over.is_over, begun = True, self._begun[version := over.on_trial.version]
            while begun and begun[0].is_over:
                if math.isfinite(realised := begun.popleft().realised):
                    self._trials.record(version, realised)
            if not begun:
                del self._begun[version]

    @property
    def version(self) -> int:
        """Of the latest policy; 0 while acting at random."""
        return self.policy.version if self.policy else 0

    def close(self) -> None:
        self._closed.set()
        if self._episodes:
            with suppress(TdstreamError):  # only a few episodes' returns are at stake
                self._trials.share(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _trial_share(self) -> float:
        return 1.0 if self.epsilon == 0 else min(TRIAL_SHARE, 1 - self.epsilon)

    def _new_episode(self) -> _Episode:
        policy = self.policy
        self._is_lost = bool(policy and policy.diagnostics.get("terminations") == 0 and self._trials.are_all_alike)
        if policy and policy.outcome != "uninformed" and self._random.random() < self._trial_share:
            return _Episode(self._trials.next(policy))
        return _Episode()

    def _in_episodes(self, states: Array, latest: Policy | None) -> Array:
        if latest and latest.outcome == "uninformed" and not latest.plan:
            latest = None
        # The exploring episodes take all the random steps, so that those are ε of the whole.
        share = 1.0 if latest is None else self.epsilon and min(1.0, self.epsilon / (1 - self._trial_share))
        chance = share / (share + _MEAN_HOLD * (1 - share))
        actions, lanes_of = np.empty(len(states), np.int64), dict[Policy, list[int]]()
        is_thin = self._is_thin(states, latest)
        for lane, episode in enumerate(self._episodes):
            if not episode.on_trial and not episode.steps_held and (is_thin[lane] or self._random.random() < chance):
                episode.held = int(self._random.integers(self._schema.actions or 1))
                episode.steps_held = 1 if is_thin[lane] else int(self._random.choice(_HOLDS, p=_HOLD_CHANCES))
            if not episode.steps_held and (policy := episode.on_trial or latest):
                lanes_of.setdefault(policy, []).append(lane)
            else:
                actions[lane], episode.steps_held = episode.held, episode.steps_held - 1
        for policy, lanes in lanes_of.items():
            actions[lanes] = policy.greedy(states[lanes])
        return actions

    def _is_thin(self, states: Array, policy: Policy | None) -> Array:
        """Where a table has too little to go by. It learns nothing of an action in a state but by trying it there."""
        if not (self.epsilon and policy and policy.features.active == 1):
            return np.zeros(len(states), bool)
        if self._is_lost:
            return np.ones(len(states), bool)
        tries = policy.jackknife.mass if policy.jackknife else _FEW_TRIES * policy.visited
        cells = policy.features.compute(as_table(states)).indices[:, 0]
        return np.asarray(tries.reshape(policy.actions, -1)[:, cells].min(axis=0) < _FEW_TRIES)

    def _keep_pace(self, steps: int) -> None:
        """A quick simulator would otherwise spend all its steps on the first policy."""
        self._steps_since_wait += steps
        if self._steps_since_wait > max(FIRST_ROUND, ROUND_SHARE * (self.policy.transitions if self.policy else 0)):
            self._steps_since_wait = 0
            try:
                if attend(self._first):
                    self._subscription.fresh(SOLVE_SECONDS)
                    self._refresh()
            except NoEstimateError:  # the first rows are still on their way
                pass
            except TdstreamError as error:
                log.warning("going on with the last policy: %s", error)

    def _refresh(self) -> None:
        if self._subscription.estimates.posted().record:
            policy = self._subscription.latest()
            assert isinstance(policy, Policy)
            self.policy = policy
        if self._episodes:
            self._trials.share(self.policy)

    def _listen(self) -> None:
        news = News()
        while not self._closed.is_set():
            try:
                news = self._subscription.estimates.await_news(news, WAIT_SECONDS)
                self._refresh()
            except NotFoundError as error:
                log.warning("keeping the last policy: %s", error)
                return
            except TdstreamError:
                self._closed.wait(WAIT_SECONDS)
