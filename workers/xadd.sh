#!/bin/sh
# A producer in any language needs only XADD. This sends one episode of the walk to specs/walk.toml:
#   sh workers/xadd.sh -u redis://127.0.0.1:6379        (the arguments go to redis-cli)
# With `writer` and `sequence`, an entry that is sent again counts once.
set -eu
writer="shell-$$-$(date +%s)"

"${REDIS_CLI:-redis-cli}" "$@" <<END
XADD tdstream:{walk:0}:transitions * state 2 reward 0 next_state 3 terminated 0 writer $writer sequence 1
XADD tdstream:{walk:0}:transitions * state 3 reward 0 next_state 4 terminated 0 writer $writer sequence 2
XADD tdstream:{walk:0}:transitions * state 4 reward 1 next_state 4 terminated 1 writer $writer sequence 3
END
