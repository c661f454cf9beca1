"""Acting on the latest published policy, with no round trip a step."""

import logging
import threading
from typing import Any, Self

import numpy as np

from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.errors import InputError, NotFoundError, TdstreamError
from tdstream.estimators.estimate import Policy
from tdstream.service.publishing.subscription import Subscription

log = logging.getLogger(__name__)

WAIT_SECONDS = 0.5


class Follower:
    """Call it with states to get ε-greedy actions. It acts at random until there is a policy, and keeps the last one
    while the server is away."""

    def __init__(self, subscription: Subscription, schema: Schema, epsilon: float, seed: int | None) -> None:
        if not 0 <= epsilon <= 1:
            raise InputError(f"epsilon must lie between 0 and 1, got {epsilon}")
        self.epsilon = epsilon
        self.policy: Policy | None = None
        self._subscription = subscription
        self._schema = schema
        self._random = np.random.default_rng(seed)
        self._closed = threading.Event()
        self._refresh()
        threading.Thread(target=self._listen, name="tdstream-follow", daemon=True).start()

    def __call__(self, states: Any) -> Array:
        """One action a state; one state alone counts as a batch of one."""
        policy, choices = self.policy, self._schema.actions or 1
        if policy is None:
            return self._random.integers(choices, size=len(self._schema.check_states(states)))
        actions = policy.greedy(states)
        exploring = np.flatnonzero(self._random.random(len(actions)) < self.epsilon)
        if len(exploring):
            actions[exploring] = self._random.integers(choices, size=len(exploring))
        return actions

    @property
    def version(self) -> int:
        """Of the policy in use; 0 while acting at random."""
        return self.policy.version if self.policy else 0

    def close(self) -> None:
        self._closed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _refresh(self) -> None:
        if self._subscription.estimates.posted().record:
            policy = self._subscription.latest()
            assert isinstance(policy, Policy)
            self.policy = policy

    def _listen(self) -> None:
        news = b"0-0"
        while not self._closed.is_set():
            try:
                news = self._subscription.estimates.await_news(news, WAIT_SECONDS)
                self._refresh()
            except NotFoundError as error:
                log.warning("keeping the last policy: %s", error)
                return
            except TdstreamError:
                self._closed.wait(WAIT_SECONDS)
