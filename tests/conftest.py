"""Every kernel test names its device, and checks by counting launches that NumPy did not answer in its place.

QARRAY_TEST_DEVICES lists the OpenCL devices to test, such as "gpu" or "cpu,cpu:1". The default is all of them.
Compiling kernels takes most of the time, so CPUs get fewer cases unless they are named: two of each test's for each
variant, or one of a DEAR test's, and on a second driver only the kernel tests in CORE. Which cases those are changes
with each commit; QARRAY_TEST_TURN repeats another commit's. With no driver the tests fail, unless the list is "none".
"""

import collections
import contextlib
import gc
import os
import re
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import qarray as qa
from qarray import _devices
from qarray._base import tracing
from qarray._engine import elastic, planning, shortcuts
from qarray._reference import HOST
from qarray.cl import discovery, tuning
from qarray.cl.drivers import folders, installed
from qarray.cl.gemm.family import dense

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=12, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=200)
settings.load_profile(os.environ.get("QARRAY_TEST_PROFILE", "quick"))
if settings().derandomize:
    # Hypothesis also draws the constants of the project's imported modules, which depend on the tests that ran before.
    providers.is_local_module_file = lambda path: False

# Few tests repeat a call as often as a program does. So shortcuts come sooner, after any plan has been made again.
shortcuts.HOT = int(os.environ.get("QARRAY_TEST_HOT", 3 if planning.REPLANS else 2))

chosen = os.environ.get("QARRAY_TEST_DEVICES")
OPENCL = [] if chosen == "none" else chosen.split(",") if chosen else qa.devices()[:-1]
if not OPENCL and not chosen:
    reasons = "; ".join(discovery.survey().passed_over)
    raise pytest.UsageError(f"no OpenCL device works: {reasons}. QARRAY_TEST_DEVICES=none tests NumPy's alone.")
PRODUCTS = [(device, variant.name) for device in OPENCL for variant in dense(_devices.named(device).features)]
ON_THE_HOST = ("scatter", "sort", "argsort", "partition")


CORE = re.compile(
    r"test_(formula.*-acl|accumulators_are_exact.*uint8-int8|output_stage\[.*uint8|depthwise\[|writing_nib)"
)
DEAR = re.compile(
    r"test_(a_cpu_packs|8_bit_rows_times|accumulators_are_exact|gemm$|dot$|integer_layers|layers$|thin_float)"
)
ON_A_CPU = re.compile(r"[\[-](cpu(:\d)?(-(amx|vnni|avx2|neon|portable))?)[\]-]")


def commit():
    with contextlib.suppress(OSError):
        done = subprocess.run(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, capture_output=True, text=True)
        return done.stdout[:7]
    return ""


# Set for the workers, which must agree even if a commit is made while they start.
TURN = os.environ.setdefault("QARRAY_TEST_TURN", commit())


def pytest_collection_modifyitems(config, items):
    if chosen or any("[" in argument for argument in config.args):
        return
    spare, cases = set(), collections.defaultdict(list)
    for item in items:
        if "cpu:" in item.name and not CORE.match(item.name):
            spare.add(item)
        elif device := ON_A_CPU.search(item.name):
            cases[item.path, item.originalname, device[1]].append(item)
    for (_, name, variant), listed in cases.items():
        # Each test and variant starts at another case, so that they do not all take the same ones.
        first, kept = zlib.crc32(f"{name} {variant} {TURN}".encode()), 1 if DEAR.match(name) else 2
        spare |= set(listed) - {listed[(first + i * len(listed) // kept) % len(listed)] for i in range(kept)}
    config.hook.pytest_deselected(items=list(spare))
    items[:] = [item for item in items if item not in spare]


def pytest_configure(config):
    # Hypothesis looks for what refers to its own generator, and misses that among frozen objects.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")


def pytest_collection_finish():
    """The collector would otherwise search all that was imported, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_report_header():
    tested = [f"{device}: {device.name}, {device.driver}" for device in qa.devices() if device in OPENCL]
    return [*tested, f"QARRAY_TEST_TURN={TURN}"]


def only_on(device, variant=None, request=None):
    """Launches are counted, not traced, so that the queue runs as it does for users."""
    ran = collections.Counter()
    token = tracing.counts.set(ran)
    with qa.options(device=device, variant=variant):
        yield device
        qa.synchronize()  # a GPU's warnings belong to this test
    tracing.counts.reset(token)
    kernels = [
        (where, how) for op, where, how in ran if how != "fallback" and (op not in ON_THE_HOST or where == device)
    ]
    assert {where for where, _ in kernels} <= {device}
    assert kernels or request is None or not needs_work(request), (
        "no kernel ran, so the test shows nothing about the device"
    )
    if variant is not None and kernels:
        assert variant in {how for _, how in kernels}


def needs_work(request):
    return not request.node.get_closest_marker("launches_nothing") and not getattr(request.node, "was_skipped", False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except pytest.skip.Exception:
        item.was_skipped = True
        raise


@pytest.fixture(params=["numpy", *OPENCL])
def device(request):
    """The reference and each OpenCL device."""
    yield from only_on(request.param, None, request)


@pytest.fixture(params=OPENCL)
def opencl(request):
    yield from only_on(request.param, None, request)


@pytest.fixture(params=[("numpy", None), *PRODUCTS], ids=lambda pair: "-".join(filter(None, pair)))
def product(request):
    """The reference and each variant of each OpenCL device."""
    yield from only_on(*request.param, request)


@pytest.fixture
def gpu_sizes(opencl, monkeypatch):
    """Runs the portable kernels as a GPU would, so that machines without one test work-groups too."""
    monkeypatch.setattr(_devices.named(opencl), "tuning", tuning.GPU)
    planning.forget()
    yield
    planning.forget()


@pytest.fixture
def without(opencl, monkeypatch):
    """A function that takes features from the device, as its trial might have."""
    from qarray.cl.backend import OpenCL

    def narrow(*features):
        (hardware,) = (found for found in discovery.survey().usable if found.device == opencl)
        narrowed = OpenCL(hardware._replace(features=hardware.features - {*features}, fingerprint=None), HOST)
        monkeypatch.setitem(_devices._backends, opencl, narrowed)
        planning.forget()
        return narrowed

    _devices.named(opencl)
    yield narrow
    planning.forget()


@pytest.fixture(autouse=True)
def strict_means_whole(request, monkeypatch):
    """Otherwise a test of a plan would pass on the eager call, if its function could not be proved."""
    from qarray._compile import Compiled

    def queued(self, args, kwargs, queued=Compiled._queued):
        assert not self._strict or request.node.get_closest_marker("runs_python"), self.explain(*args, **kwargs)
        return queued(self, args, kwargs)

    monkeypatch.setattr(Compiled, "_queued", queued)


@pytest.fixture
def runs(monkeypatch):
    """Has an item for each time that a compiled function's Python was traced."""
    from qarray._compile.trace import Trace

    found, start = [], Trace.__init__
    monkeypatch.setattr(Trace, "__init__", lambda *args, **how: found.append(1) or start(*args, **how))
    return found


@pytest.fixture
def rng():
    """A generator of the test's own. One in a module would give data that depend on which tests ran before."""
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def same_searches():
    """Some tests count how much of an array a write looks at, which must not depend on earlier tests either."""
    elastic._chance.seed(0)


@pytest.fixture
def host():
    """For checks that do not depend on the device."""
    yield from only_on("numpy")


@pytest.fixture
def untried(tmp_path):
    """An environment with no verdict on the drivers, which still has the kernels that other tests compiled."""
    return {"XDG_CACHE_HOME": tmp_path / "cache", "POCL_CACHE_DIR": folders.pocl()}


def only_the_wheel():
    """The PoCL that is installed with qarray. Its ways are known, and it starts soonest."""
    library = next((Path(installed.extension()).parent / ".libs").glob("libpocl*.so"), None)
    return {"OCL_ICD_VENDORS": library, "OCL_ICD_FILENAMES": None} if library else {}


@pytest.fixture
def wheel(untried):
    return untried | (only_the_wheel() or pytest.skip("there is no PoCL wheel for this system"))
