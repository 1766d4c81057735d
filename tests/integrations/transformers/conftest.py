from tests.checkpoint.conftest import check, folder  # noqa: F401
