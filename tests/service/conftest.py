import pytest

from hubscore.app.embedded_postgres import EmbeddedPostgres
from tests.support.browser_helpers import launch_chromium, open_monitored_page
from tests.support.datasets import LOMO, ORACLE, ROWS
from tests.support.harness import ServiceStack, ServiceTestClient


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with EmbeddedPostgres(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture(scope="session")
def shared(cluster, tmp_path_factory):
    """One service, shared by all tests that do not stop it."""
    with ServiceStack(cluster, tmp_path_factory.mktemp("shared"), analysis_delay_seconds=0) as stack:
        stack.server = stack.start_server(worker_count=1)
        yield stack


@pytest.fixture(scope="session")
def api(shared):
    return ServiceTestClient(shared.server.url)


@pytest.fixture
def stack(cluster, tmp_path):
    """A new database without processes, for tests that inject faults or change settings."""
    with ServiceStack(cluster, tmp_path, stall_seconds=3) as isolated:
        yield isolated


@pytest.fixture
def hub(api):
    return api.create_hub(ROWS, ORACLE)


@pytest.fixture(scope="session")
def toy(api):
    """A hub that tests must not modify."""
    return api.create_hub(ROWS, ORACLE)


@pytest.fixture(scope="session")
def lomo(api, toy):
    return api.run_job(toy, LOMO)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as running:
        yield running


@pytest.fixture
def page(browser, api):
    with open_monitored_page(browser, api.url) as watched:
        yield watched
