"""Your own loop, following the policy that the service keeps improving: python workers/cartpole.py [STEPS]

It feeds specs/cartpole.toml, and needs a learner to be running.
"""

import sys

import gymnasium

import tdstream
from tdstream import sim

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000

with tdstream.connect() as client:
    stream = client.open("cartpole")
    with (
        stream.follow(wait=True) as follower,
        sim.Record(gymnasium.make("CartPole-v1"), stream, policy=follower) as env,
    ):
        observation, _ = env.reset()
        for _ in range(steps):
            observation, _, terminated, truncated, _ = env.step(follower(observation)[0])
            if terminated or truncated:
                observation, _ = env.reset()
    try:
        print(f"The best policy so far is version {stream.best_policy().version}.")
    except tdstream.NoEstimateError:
        print("No policy has been tried yet. Is a learner running?")
