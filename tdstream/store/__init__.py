"""The only part that talks to Redis: keys, the log, leases, checkpoints, estimates and the local server."""

from tdstream.errors import ServiceError

try:
    import concurrent.futures.thread  # noqa: F401 (redis-py needs it, and Python refuses it once the program has ended)
except RuntimeError:
    raise ServiceError(
        "nothing was sent, because redis-py cannot be loaded after the main thread has ended; "
        "call tdstream.connect() once before then"
    ) from None
