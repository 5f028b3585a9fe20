import pytest

from tests.standin import answering


@pytest.fixture
def provider(provider):
    """It uses the whole of a dime's output."""
    provider.usual = answering(output=100)
    return provider
