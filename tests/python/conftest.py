import os

import pytest
import torch

# Those run on two ranks, which test_ranks.py starts.
collect_ignore = [] if "AMAXIS_TEST_STORE" in os.environ else ["two_ranks"]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
