from tests.cli.conftest import cli, start  # noqa: F401
from tests.files.conftest import saved, small_chunks  # noqa: F401
