"""The rules that hold for every op, other than accuracy and 64-bit offsets."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fundusfast as ff
from fundusfast.diagnostics import samples
from fundusfast.diagnostics.samples import incoming_gradients
from fundusfast.ops import records
from tests.helpers import DEVICE

OPS = {
    "lap": lambda n: samples.lap((n, 19, 7, 9), 3),
    "linear": lambda n: samples.linear((n, 5, 12), 20, 3, dropout=0.2),
    "qkv": lambda n: samples.qkv((n, 5, 12), 3, dropout=0.2, frozen=False),
    "projection": lambda n: samples.projection((n, 5, 12), 3, 2, dropout=0.2, frozen=False),
    "block": lambda n: samples.block((n, 5, 16), 3, 2, dropout=0.2, heads=1, depth=2, first_token=True),
    "block-low-memory": lambda n: samples.block((n, 5, 8), 3, 0, ("qkv", "proj", "fc2"), gains=True, low_memory=True),
    "mbconv": lambda n: samples.mbconv((n, 5, 3, 4), 9),
    "ndtr": samples.ndtr,
    "copula": samples.copula,
}
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
exactly = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(params=OPS)
def make(request):
    return lambda n=3: OPS[request.param](n).to(DEVICE, torch.float32)


@pytest.fixture(params=["kernels", "auto"])
def backend(request):
    with ff.use_backend(request.param):
        yield request.param


def step(sample, grads):
    return torch.autograd.grad(sample.forward(), list(sample.trained.values()), grads)


class CustomOpCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fundusfast":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def spread_out(_, tensor):
    """The same values, with gaps and with the axes stored in reverse order."""
    axes = list(reversed(range(tensor.dim())))
    return torch.stack([tensor.permute(axes)] * 2, -1)[..., 1].permute(axes)


def test_non_contiguous_inputs_and_gradients(make, backend):
    sample = make()
    grads = incoming_gradients(sample.forward())
    torch.manual_seed(1)
    dense = step(sample, grads)
    torch.manual_seed(1)
    torch.testing.assert_close(step(sample.map(spread_out), [spread_out("", grad) for grad in grads]), dense)
    torch.testing.assert_close(sample.map(spread_out).results(backend), sample.results(backend))


def test_broadcast_gradient_from_one_output(make, backend):
    found = []
    for name, sample in ((backend, make()), ("reference", make().to(DEVICE, torch.float64))):
        torch.manual_seed(1)
        with ff.use_backend(name):
            total = sample.forward()[0].sum()
        found.append(torch.autograd.grad(total, list(sample.trained.values()), materialize_grads=True))
    torch.testing.assert_close(found[0], [grad.float() for grad in found[1]])


def test_the_last_output_may_be_changed_in_place(make, backend):
    sample = make()

    def doubled(**inputs):
        out = sample.function(**inputs)
        return (out[-1] if isinstance(out, tuple) else out).mul_(2)

    changed = replace(sample, function=doubled)
    torch.testing.assert_close(changed.results(backend), changed.results("reference"))


def test_empty_batch(make, backend):
    exactly(make(0).results(backend), make(0).results("reference"))


def test_inputs_and_incoming_gradients_are_not_written(make, backend):
    sample = make()
    grads = incoming_gradients(sample.forward())
    tensors = [*sample.inputs.values(), *grads]
    before = [t.clone() for t in tensors]
    step(sample, grads)
    exactly(tensors, before)


def test_no_host_synchronisation(make, backend):
    sample = make()
    grads = incoming_gradients(sample.forward())
    if DEVICE.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step(sample, grads)
    finally:
        if DEVICE.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert not {event.name for event in profile.events()} & {"aten::item", "aten::nonzero", "aten::equal"}


@pytest.mark.parametrize("autocast", [False, True])
def test_opcheck(make, backend, autocast, monkeypatch):
    monkeypatch.setattr(records, "is_traced", lambda _: True)
    sample = make().to(DEVICE, torch.bfloat16 if autocast else torch.float32, autocast)
    with CustomOpCalls() as recorded:
        sample.results(backend)
    assert recorded.calls or (sample.op, backend, DEVICE.type) == ("lap_flatten", "auto", "cpu")
    for op, args in recorded.calls:
        forward = "backward" not in op.name()

        def fresh(t, forward=forward):
            # opcheck takes a NaN label for a change, and backward ops have no gradient of their own.
            return t.detach().nan_to_num().requires_grad_(forward and t.requires_grad)

        torch.library.opcheck(op, torch.utils._pytree.tree_map_only(torch.Tensor, fresh, args))


def test_fullgraph_compile_with_changing_shapes(make, backend):
    torch.compiler.reset()
    function = torch.compile(make().function, fullgraph=True, backend="aot_eager")
    for sample in (make(3), make(4)):
        torch.testing.assert_close(replace(sample, function=function).results(backend), sample.results(backend))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(make, backend, reentrant):
    found = []
    for wrap in (lambda f, *args: f(*args), partial(checkpoint, use_reentrant=reentrant)):
        sample = make()
        torch.manual_seed(1)
        out = wrap(
            lambda *args, s=sample: s.function(**dict(zip(s.inputs, args, strict=True))), *sample.inputs.values()
        )
        outputs = out if isinstance(out, tuple) else (out,)
        torch.autograd.backward(outputs, incoming_gradients(outputs))
        found.append([t.grad for t in sample.trained.values()])
    exactly(*found)


def test_backward_needs_only_what_the_hooks_saw(make, backend):
    """Hooks that keep copies must be enough, though every input and output is spoilt after forward."""
    sample = make()
    expected = sample.results(backend)
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
        outputs = sample.forward()
    for tensor in (*sample.inputs.values(), *outputs):
        tensor.data.zero_()
    grads = torch.autograd.grad(outputs, list(sample.trained.values()), incoming_gradients(outputs))
    exactly(list(grads), [expected[f"d {name}"] for name in sample.trained])


def test_results_are_reproducible(make, backend):
    sample = make(5 if (backend, DEVICE.type) == ("kernels", "cpu") else 40)  # interpreted programs cannot race
    exactly(sample.results(backend), sample.results(backend))


@pytest.mark.parametrize("op", ["linear", "qkv", "projection"])
def test_dropout_and_bias_stay_on_the_kernel_and_follow_the_generator(op):
    sample = OPS[op](3).to(DEVICE, torch.float32)
    with ff.use_backend("kernels"), CustomOpCalls() as recorded:
        torch.manual_seed(5)
        first, second = sample.forward()[0], sample.forward()[0]
        torch.manual_seed(5)
        again = sample.forward()[0]
    assert [args[-1] for _, args in recorded.calls] == [True] * 3
    assert torch.equal(first, again)
    assert not torch.equal(first, second)


def test_dropout_drops_its_share_and_keeps_the_mean():
    x, eye = torch.ones(500, 16, device=DEVICE), torch.eye(16, device=DEVICE)
    pairs = torch.stack([eye, eye])
    with ff.use_backend("kernels"):
        q, k, v = ff.ops.lora_qkv(x, x.new_zeros(48, 16), None, pairs, pairs, dropout=0.25).chunk(3, 1)
    assert (q == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert v.mean().item() == pytest.approx(1, abs=0.03)
    assert not k.any()
    assert not torch.equal(q, v)


@pytest.mark.sanitize
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_kernel_gives_nan_for_an_unknown_eye():
    sample = OPS["projection"](3).to(DEVICE, torch.float32)
    sample.inputs["eye"] = torch.tensor([-1, 1, 2], device=DEVICE)
    assert sample.results("kernels")["output 1"].isnan().all(2).all(1).tolist() == [True, False, True]


def test_first_layer_needs_no_input_gradient(backend):
    for op in ("qkv", "projection"):
        sample = OPS[op](3).to(DEVICE, torch.float32)
        sample.inputs["x"].requires_grad_(False)
        torch.testing.assert_close(sample.results(backend), sample.results("reference"))


@needs_gpu
def test_cuda_graph_replays_with_new_inputs(make):
    """Capture fails if a kernel leaves the current stream or waits for the host."""
    sample = make()
    sample = replace(sample, function=partial(sample.function, dropout=0.0)) if "lora_a" in sample.inputs else sample
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with ff.use_backend("kernels"):
        with torch.cuda.stream(stream):
            grads = incoming_gradients(sample.forward())
            step(sample, grads)
        with torch.cuda.graph(graph, stream=stream):
            captured = step(sample, grads)
        next(iter(sample.trained.values())).data.mul_(0.5)
        graph.replay()
        torch.testing.assert_close(captured, step(sample, grads))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one(make):
    sample = make().to("cuda:1", torch.float32)
    torch.testing.assert_close(sample.results("kernels"), sample.results("reference"))
    assert torch.cuda.current_device() == 0
