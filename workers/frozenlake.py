"""A Gymnasium vector environment under a random policy: python workers/frozenlake.py [TRANSITIONS]

It feeds specs/frozenlake.toml. Start as many as you like.
"""

import sys

import gymnasium

import tdstream
from tdstream import sim

transitions = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
env = gymnasium.make_vec("FrozenLake-v1", num_envs=8)

with tdstream.connect() as client, client.open("frozenlake").writer() as writer:
    for batch in sim.first_transitions(sim.gym_source(env), transitions):
        writer.extend(batch)
