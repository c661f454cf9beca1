"""Your own simulator, one step at a time: python workers/walk.py [EPISODES]

It feeds specs/walk.toml on the server at TDSTREAM_URL, or on the private local one.
"""

import random
import sys

import tdstream

episodes = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000

with tdstream.connect() as client, client.open("walk").writer() as writer:
    for _ in range(episodes):
        state, terminated = 2, False
        while not terminated:
            next_state = state + random.choice((-1, 1))
            terminated = next_state in (-1, 5)
            writer.append(state, float(next_state == 5), next_state, terminated=terminated)
            state = next_state
