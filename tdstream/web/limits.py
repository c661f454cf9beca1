"""The most that one request may bring or ask for. docs/http.md lists them."""

MOST_BODY_BYTES = 16 << 20
MOST_ROWS = 100_000  # states in a query, or transitions in a post
MOST_ANSWER_NUMBERS = 2_000_000  # states × actions × reward signals
MOST_LABEL_CHARACTERS = 256
FRESH_WAIT_SECONDS = 30.0
POST_WAIT_SECONDS = 5.0  # for room in the backlog
