"""Real servers on this machine: the private one that commands share, and throwaway ones. They need POSIX."""

from tdstream.store.local.program import server_program
from tdstream.store.local.servers import LocalServer, PrivateServer

__all__ = ["LocalServer", "PrivateServer", "server_program"]
