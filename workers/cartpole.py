"""A worker that follows the policy which the service keeps improving: python workers/cartpole.py [TRANSITIONS]

It feeds specs/cartpole.toml, and needs a learner to be running.
"""

import sys

import gymnasium

import tdstream
from tdstream import sim

transitions = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
env = gymnasium.make_vec("CartPole-v1", num_envs=32)

with tdstream.connect() as client:
    stream = client.open("cartpole")
    with stream.writer() as writer, stream.follow(epsilon=0.5) as policy:
        for batch in sim.first_transitions(sim.gym_source(env, policy=policy), transitions):
            writer.extend(batch)
