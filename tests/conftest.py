import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from fundusfast.ops.backend import fusing_any_size
from tests import interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
os.environ["HF_HUB_OFFLINE"] = "1"
torch.backends.cudnn.allow_tf32 = False
interpreter.speed_up()
gc.set_threshold(100_000)  # the interpreter and the compilers make short-lived objects by the million

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_image_cache(tmp_path_factory):
    os.environ["FUNDUSFAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def any_size_is_fused():
    with fusing_any_size():
        yield


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
