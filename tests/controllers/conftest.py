import pytest


@pytest.fixture(autouse=True)
def _with_operator(operator):
    """Every test here has one running."""
