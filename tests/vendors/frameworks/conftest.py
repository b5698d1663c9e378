from tests.integrations.transformers.conftest import calls, implementation  # noqa: F401
