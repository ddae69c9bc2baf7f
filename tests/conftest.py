import contextlib
import gc
import os
import signal
import sys
import uuid

import cloudpickle
import hypothesis
import pytest

from tests.harness.daemon import Daemon
from tests.harness.lending import Lender
from tests.harness.programs import NoDaemon
from tests.harness.rank import Rank

pytest_plugins = ["tests.harness.gpu"]

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")

for variable in list(os.environ):
    if variable.startswith(("SHMD_", "SLURM_", "TORCHELASTIC_", "AWS_", "FSSPEC_")):
        del os.environ[variable]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Or each of the suite's hundreds of daemons would compile its source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell starts a background job with SIGINT ignored, which every process of a test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

_lender = Lender()


def pytest_collection_modifyitems(items):
    # So that a rank can run a test module's functions without importing that module.
    for name in {item.module.__name__ for item in items} & sys.modules.keys():
        cloudpickle.register_pickle_by_value(sys.modules[name])
    # Hundreds of tests collect garbage, which would spend 0.2 s on imported modules each time.
    gc.collect()
    gc.freeze()


def pytest_runtest_logfinish():
    _lender.take_back()


def pytest_sessionfinish():
    _lender.close()


@pytest.fixture
def start_daemon():
    """Starts daemons with flags or a configuration of the test's choosing."""
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            daemon = stack.enter_context(Daemon(*flags, **options))
            stack.callback(lambda: print(daemon.log()))  # pytest shows it if the test failed
            return daemon

        yield start


@pytest.fixture(scope="session")
def _shared_daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def daemon():
    """A daemon that is as good as new, and that the test may do anything to."""
    loan = _lender.lend()
    yield loan
    print(log := loan.log())  # pytest shows it if the test failed
    assert "Traceback" not in log


@pytest.fixture(scope="module")
def module_daemon():
    """One for all of a module's tests, which must leave it empty."""
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def client(_shared_daemon):
    """A client in a namespace of its own, for tests that do not look at the daemon as a whole."""
    return _shared_daemon.client(namespace=uuid.uuid4().hex, timeout=30)


@pytest.fixture
def rank(request):
    """Starts processes that use `on`, by default the test's `daemon`."""
    with contextlib.ExitStack() as stack:

        def start(on=None, **options):
            address = (on or request.getfixturevalue("daemon")).address
            return stack.enter_context(contextlib.closing(Rank(address, **options)))

        yield start


@pytest.fixture
def no_daemon(tmp_path):
    with contextlib.closing(NoDaemon(tmp_path)) as environment:
        yield environment


@pytest.fixture(scope="session", autouse=True)
def _torchrun_logs(tmp_path_factory):
    """Or each torchrun leaves a folder in /tmp."""
    os.environ["PET_LOG_DIR"] = str(tmp_path_factory.mktemp("torchrun"))
