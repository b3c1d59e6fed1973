"""The CUDA timer on a fake GPU that keeps the rules of torch's graphs, streams and generators."""

import weakref
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from tests.experiments import doubling
from workbench.experiment import harness, operands, torch_settings
from workbench.experiment.gate import variant_state
from workbench.experiment.timing import cuda

LAUNCH = 20e-6


class Stream(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__


class Event:
    def __init__(self, enable_timing=False):
        self.at = None

    def record(self):
        self.at = max(self.gpu.busy_until[self.gpu.current_stream()], self.gpu.now)

    def elapsed_time(self, end):
        return 1e3 * (end.at - self.at)

    def synchronize(self):
        self.gpu.wait_in_the_driver()


class FakeGpu:
    """Each stream is a queue. A capture records the kernels of its own stream, and no others."""

    def __init__(self):
        self.now, self.busy_until, self.present = 0.0, defaultdict(float), "cuda:0"
        self.streams = {name: Stream(device=name) for name in ("cuda:0", "cuda:1")}
        self.default_capture_stream = self.capture = None
        self.sync_mode, self.random_is_capturing, self.failed_captures = 0, False, 0
        self.allocates_for = None
        self.native = SimpleNamespace(
            _cuda_synchronize=self.wait_in_the_driver,
            _cuda_endAllocateToPool=self.end_allocating,
            _cuda_releasePool=lambda index, pool: None,
        )
        self.Event = type("Event", (Event,), {"gpu": self})

    def launch(self, seconds, work=lambda: None, stream=None):
        self.now += LAUNCH
        stream = stream or self.current_stream()
        if self.capture and self.capture[0] is stream:
            self.capture[1].append((seconds, work))
        else:
            self.enqueue(stream, seconds, work)

    def enqueue(self, stream, seconds, work):
        self.busy_until[stream] = max(self.busy_until[stream], self.now) + seconds
        work()

    def synchronize(self):
        self.native._cuda_synchronize()

    def wait_in_the_driver(self):
        """Another library may call this, where torch does not see it."""
        if self.capture:
            self.is_broken = True
            raise RuntimeError("operation not permitted when stream is capturing")
        self.now = max([self.now, *self.busy_until.values()])

    def item(self):
        if self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.wait_in_the_driver()

    def graph_pool_handle(self):
        return object()

    def end_allocating(self, index, pool):
        if pool is not self.allocates_for:
            raise RuntimeError("not currently recording to mempool_id")
        self.allocates_for = None

    def CUDAGraph(self):
        @torch.inference_mode()
        def replay():
            for kernel in graph.kernels:
                self.enqueue(self.current_stream(), *kernel)

        graph = SimpleNamespace(kernels=[], replay=replay)
        return graph

    @contextmanager
    def graph(self, graph, pool=None, stream=None):
        self.synchronize()
        self.default_capture_stream = self.default_capture_stream or self.Stream(self.present)
        stream = stream or self.default_capture_stream
        before = self.streams[stream.device]
        self.set_stream(stream)
        self.capture, self.random_is_capturing = (stream, graph.kernels), True
        self.is_broken, self.allocates_for = False, self.allocates_for or pool
        try:
            yield
        finally:
            self.capture = None
            if self.is_broken:  # `capture_end` raises before it has reset anything.
                self.failed_captures += 1
                raise RuntimeError("operation failed due to a previous error during capture")
            if pool is self.allocates_for:
                self.allocates_for = None
            self.random_is_capturing = False
            self.set_stream(before)

    @contextmanager
    def device(self, name):
        self.present = name
        yield

    def Stream(self, device):
        return Stream(device=device, device_index=int(device[-1]))

    def current_stream(self):
        return self.streams[self.present]

    def set_stream(self, stream):
        self.streams[stream.device] = stream

    def get_sync_debug_mode(self):
        return self.sync_mode

    def set_sync_debug_mode(self, mode):
        self.sync_mode = mode

    def get_device_properties(self, device):
        return SimpleNamespace(L2_cache_size=4 << 20)


@pytest.fixture
def gpu(monkeypatch):
    gpu = FakeGpu()
    fake_torch = SimpleNamespace(cuda=gpu, _C=gpu.native, version=SimpleNamespace(hip=None))
    monkeypatch.setattr(cuda, "torch", fake_torch)
    monkeypatch.setattr(cuda, "perf_counter", lambda: gpu.now)
    monkeypatch.setattr(operands, "device_of", lambda _: "cuda:0")
    return gpu


def doubler(gpu, seconds, stream=None, then=lambda: None):
    def call(x):
        out = torch.empty_like(x)
        gpu.launch(seconds, lambda: torch.add(x, x, out=out), stream)
        then()
        return out

    return call


def timed(*functions, device="cuda:0"):
    def fresh():
        return (torch.arange(1.0, 5.0),)

    def is_right(output):
        return torch.equal(output, 2 * fresh()[0])

    timers = {
        str(i): cuda.CudaTimer(function, [fresh(), fresh()], device, fresh, is_right)
        for i, function in enumerate(functions)
    }
    assert cuda.agree_on_a_method(timers, lambda _: nullcontext()) == list(timers)
    (method,) = {timer.method for timer in timers.values()}
    for timer in timers.values():
        timer.warm_up(0.002)
    return method, [timer.sample(lambda: None) for timer in timers.values()]


def test_short_calls_are_replayed_and_long_ones_launched(gpu):
    assert timed(doubler(gpu, 2e-6)) == ("graph", [pytest.approx(2e-6)])
    assert timed(doubler(gpu, 5e-3)) == ("events", [pytest.approx(5e-3)])


def test_the_variants_of_a_case_share_one_method(gpu):
    short, long = doubler(gpu, 2e-6), doubler(gpu, 300e-6)
    assert timed(short, long) == ("graph", pytest.approx([2e-6, 300e-6]))
    method, seconds = timed(short, doubler(gpu, 2e-6, then=gpu.item))
    assert (method, seconds) == ("events", pytest.approx([LAUNCH, LAUNCH + 2e-6], rel=0.01))


def test_a_kernel_on_another_stream_is_timed_by_the_wall_clock(gpu):
    method, seconds = timed(doubler(gpu, 100e-6, Stream()), doubler(gpu, 100e-6))
    assert (method, seconds) == ("wall clock", pytest.approx([100e-6] * 2, rel=0.03))


@pytest.mark.parametrize("how", ["all", "the first half", "in place"])
def test_a_graph_that_lacks_a_kernel_is_not_used(gpu, how):
    side = Stream()

    def call(x):
        middle, out = torch.empty_like(x), torch.empty_like(x)
        if how == "in place":
            gpu.launch(5e-6, lambda: x.mul_(2), side)
            return x
        gpu.launch(5e-6, lambda: torch.add(x, x, out=middle), side)
        gpu.launch(5e-6, lambda: out.copy_(middle), side if how == "all" else None)
        return out

    method, (seconds,) = timed(call)
    assert (method, seconds >= LAUNCH * 0.99) == ("events", True)


def test_nor_is_one_on_another_librarys_arrays(gpu, monkeypatch):
    monkeypatch.setattr(operands, "is_foreign_gpu_array", lambda _: True)
    assert timed(doubler(gpu, 2e-6))[0] == "events"


def test_a_capture_leaves_the_users_tensors_as_they_were(gpu):
    weights = torch.arange(1, 5)
    for function in (doubler(gpu, 2e-6, then=gpu.wait_in_the_driver), doubler(gpu, 2e-6, Stream())):
        is_right = (2 * weights).equal
        timer = cuda.CudaTimer(function, [(weights,)], "cuda:0", lambda: (weights,), is_right)
        assert not timer.capture()
        assert weights.tolist() == [1, 2, 3, 4]
    assert timed(torch.inference_mode()(doubler(gpu, 2e-6)))[0] == "graph"


def test_a_second_gpu_gets_a_capture_stream_of_its_own(gpu):
    assert timed(doubler(gpu, 2e-6)) == timed(doubler(gpu, 2e-6), device="cuda:1")


def test_a_sync_is_found_without_a_capture_and_a_failed_capture_is_undone(gpu):
    stream = gpu.current_stream()
    for wait in (gpu.item, gpu.synchronize, lambda: gpu.Event().synchronize()):
        assert timed(doubler(gpu, 2e-6, then=wait))[0] == "events"
    assert (gpu.failed_captures, gpu.sync_mode) == (0, 0)
    assert timed(doubler(gpu, 2e-6, then=gpu.wait_in_the_driver))[0] == "events"
    assert (gpu.failed_captures, gpu.random_is_capturing, gpu.allocates_for) == (1, False, None)
    assert gpu.current_stream() is stream


@pytest.mark.parametrize(("copies", "mib", "blocks"), [(1, 1, 1), (8, 1, 8), (8, 4, 3), (8, 64, 1)])
def test_outputs_rotate_with_the_inputs_until_they_outgrow_the_cache(gpu, copies, mib, blocks):
    alive, most_alive = weakref.WeakValueDictionary(), [0]

    def call():
        out = torch.empty(mib << 20, dtype=torch.uint8)
        alive[id(out)] = out
        most_alive[0] = max(most_alive[0], len(alive))
        gpu.launch(1e-3)
        return out

    cuda.CudaTimer(call, [()] * copies, "cuda:0", tuple, bool).survey()
    assert (most_alive, len(alive)) == ([blocks], 0)


def test_rotation_outgrows_the_last_cache(gpu):
    assert cuda.copies_to_rotate("cuda:0", 4 << 20) == (3, True)
    assert cuda.copies_to_rotate("cuda:0", 64) == (256, False)
    cuda.torch.version.hip = "7.0"
    assert cuda.copies_to_rotate("cuda:0", 4 << 20) == (192, True)


def test_free_blocks_of_any_size_are_poisoned_on_a_gpu(monkeypatch):
    sizes = defaultdict(set)
    monkeypatch.setattr(torch, "full", lambda shape, _, dtype, device: sizes[device].update(shape))
    for device in ("cpu", "cuda:0"):
        variant_state.poison_free_blocks(device, 2**22)
    assert sizes == {"cpu": {2**22}, "cuda:0": {2**22, 2**23, 2**24}}  # These count 16-bit words.


def test_another_librarys_device_array_is_on_the_gpu(monkeypatch):
    class Foreign:
        def __init__(self, kind):
            self.kind = kind

        def __dlpack__(self):
            raise NotImplementedError

        def __dlpack_device__(self):
            return self.kind, 1

    monkeypatch.setattr(
        torch.utils.dlpack, "from_dlpack", lambda _: SimpleNamespace(device="cuda:1")
    )
    assert [operands.device_of([Foreign(kind)]) for kind in (1, 2)] == ["cpu", "cuda:1"]


@pytest.mark.parametrize(
    ("dtype", "precision", "unit"),
    [
        (torch.float32, None, "f32"),
        (torch.float32, "tf32", "tf32"),
        (torch.bfloat16, None, "bf16"),
        (torch.float16, None, "f16"),
        (torch.float8_e4m3fn, None, "fp8"),
        (torch.int8, None, "int8"),
        (torch.float64, None, "f64"),
    ],
)
def test_the_unit_follows_the_dtype(dtype, precision, unit):
    variant = variant_state.VariantState(wb.Variant(abs, precision=precision), None)
    variant.copies = (torch.zeros(1, dtype=dtype), torch.zeros(1, dtype=torch.int64))
    assert harness._unit(variant, "cuda:0") == unit
    assert harness._unit(variant, "cpu") == ("f64" if unit == "f64" else "f32")


def test_workers_take_over_the_backends_settings():
    def witness(x):
        matmul = torch.backends.cuda.matmul
        assert matmul.fp32_precision == "tf32"
        assert not matmul.allow_bf16_reduced_precision_reduction
        return x + x

    with torch_settings.restored():
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        doubling({"a": witness}).run(isolate=True, rounds=1, ceilings=False).assert_ok()
    assert torch.get_float32_matmul_precision() == "highest"


def test_and_the_current_gpu_where_they_have_it(monkeypatch):
    present = [1]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: present[-1])
    monkeypatch.setattr(torch.cuda, "set_device", present.append)
    settings = torch_settings.current()
    for count in (2, 1):
        monkeypatch.setattr(torch.cuda, "device_count", lambda count=count: count)
        present.append(0)
        with torch_settings.applied(settings):
            assert present[-1] == count - 1


@pytest.mark.needs_gpu
def test_a_short_gpu_call_is_timed_and_flagged():
    experiment = doubling(inputs=lambda n: (torch.randn(n, device="cuda"),))
    frame = experiment.run(ceilings=False).frame
    assert set(frame["timer"]) == {"graph"}
    assert (frame["host_seconds"] > frame["seconds"]).all()
    assert frame["message"].str.contains("launch-bound").all()


@pytest.mark.needs_gpu
def test_a_variant_that_synchronizes_leaves_the_allocator_working():
    def waiting(x):
        torch.cuda.synchronize()
        return x + x

    experiment = doubling({"waits": waiting}, inputs=lambda n: (torch.randn(n, device="cuda"),))
    assert set(experiment.run(ceilings=False).frame["timer"]) == {"events"}
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()  # It frees nothing while the allocator is in a capture.
    assert torch.cuda.memory_reserved() <= reserved - (1 << 28)


@pytest.mark.needs_gpu
def test_rotated_calls_write_to_different_blocks():
    addresses = set()

    def call(x):
        addresses.add((out := x + x).data_ptr())
        return out

    sets = [(torch.randn(1 << 16, device="cuda"),) for _ in range(4)]
    cuda.CudaTimer(call, sets, "cuda:0", tuple, bool).survey()
    assert len(addresses) >= 4
