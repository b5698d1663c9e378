from tests.ops.conftest import any_size  # noqa: F401
