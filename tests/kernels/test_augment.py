import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fundusfast as ff
from fundusfast.errors import InputError
from fundusfast.kernels import extension
from fundusfast.ops.augment import augment
from fundusfast.reference import augment as reference
from tests.helpers import DEVICE

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)


@pytest.mark.parametrize("lanes", [lanes for lanes in (1, 4, 8) if lanes <= extension.cpu_lanes()])
@given(st.integers(1, 5), st.integers(1, 40), st.integers(1, 140), st.booleans(), st.integers(0, 99))
def test_it_matches_float64(monkeypatch, lanes, n, height, width, mixed, seed):
    monkeypatch.setattr(extension, "cpu_lanes", lambda: lanes)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    rng = np.random.default_rng(seed)
    canvases = torch.from_numpy(rng.integers(0, 256, (n, width, height, 3), np.uint8)).transpose(1, 2)
    warp = (np.eye(2, 3) + rng.normal(0, [0.3, 0.3, 5], (n, 2, 3))).astype(np.float32)
    colour = (np.eye(3, 4) + rng.normal(0, 0.2, (n, 3, 4))).astype(np.float32)
    other = torch.randn(n, height, width, 3, dtype=torch.float64) if mixed else None
    scale = torch.tensor([[1 / 255] * 3, [-m for m in MEAN]], dtype=torch.float64) / torch.tensor(STD)
    expected = reference.augment(canvases, *(torch.from_numpy(m).double() for m in (warp, colour)), scale, other, 0.7)
    for backend, device in (("kernels", "cpu"), ("auto", DEVICE), ("reference", DEVICE)):
        with ff.use_backend(backend):
            mix = (other.to(device, torch.float32), 0.7) if mixed else ()
            found = augment(canvases.to(device), warp, colour, MEAN, STD, *mix)
        torch.testing.assert_close(found.cpu().double(), expected, rtol=0, atol=5e-4)  # a fortieth of a grey level


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30])
def test_no_warp_reads_outside_the_canvas(value):
    canvases = torch.full((1, 9, 70, 3), 255, dtype=torch.uint8)
    with ff.use_backend("kernels"):
        assert not augment(canvases, np.full((1, 2, 3), value), np.eye(3, 4)[None], (0,) * 3, STD).any()


def test_shapes_are_checked():
    canvases, warp, colour = torch.zeros(2, 4, 4, 3, dtype=torch.uint8), np.zeros((2, 2, 3)), np.zeros((2, 3, 4))
    with pytest.raises(InputError, match="each image"):
        augment(canvases, warp[:1], colour, MEAN, STD)
    with pytest.raises(InputError, match="one shape"):
        augment(canvases, warp, colour, MEAN, STD, torch.zeros(1, 4, 4, 3), 0.5)
