import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

_MARKER_BY_FIXTURE = {"cluster": pytest.mark.postgres, "browser": pytest.mark.browser}


def pytest_itemcollected(item):
    """Mark each test by the resources that it uses, directly or through other fixtures."""
    for fixture_name, marker in _MARKER_BY_FIXTURE.items():
        if fixture_name in getattr(item, "fixturenames", ()):
            item.add_marker(marker)
