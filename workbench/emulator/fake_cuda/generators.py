"""The GPU's random numbers. They come from the CPU's algorithm, with generators of their own."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from workbench.emulator.fake_cuda.context import active_cuda, required_cuda, torch_is_asking, wrap
from workbench.emulator.fake_cuda.sides import GPU
from workbench.patches import replace

_Generator = torch.Generator
_SALT = 0x5DEECE66D
"""One seed gives other numbers on a card than on the CPU. Equal ones could hide a mix-up."""
_GPU_STATE = "_workbench_gpu_state"
DRAWING = (
    *("normal_", "uniform_", "random_", "bernoulli_", "exponential_", "cauchy_", "geometric_"),
    *("log_normal_", "normal", "bernoulli", "multinomial", "randperm", "poisson", "binomial"),
    *("_standard_gamma", "_sample_dirichlet", "rrelu_with_noise", "rrelu_with_noise_"),
)
"""Every random function of torch's draws its numbers through these operators."""


class GpuGenerator(torch.Generator):
    """A CPU generator that was asked for as a GPU's."""

    device = GPU

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuGenerator, (), super().__reduce__()[2]

    def manual_seed(self, seed: int) -> torch.Generator:
        return super().manual_seed(seed ^ _SALT)

    def initial_seed(self) -> int:
        return super().initial_seed() ^ _SALT

    def seed(self) -> int:
        return super().seed() ^ _SALT

    def clone_state(self) -> torch.Generator:
        return copy.copy(self)


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Generator)

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        cuda = active_cuda()
        on_gpu = cuda and cuda.places_tensors and torch.device(device).type == "cuda"
        return GpuGenerator().manual_seed(_SALT * 3) if on_gpu else _Generator(device)


Generator = _AnyGenerator("Generator", (), {})


class _Default:
    """The default generator. Until it is seeded, it follows a seed from before the block."""

    def __init__(self) -> None:
        self._generator, self._is_seeded = GpuGenerator(), False

    def __call__(self) -> torch.Generator:
        if not self._is_seeded:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                self.seed(int(torch.randint(1 << 62, (), generator=torch.default_generator)))
        return self._generator

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(int(seed))
        self._is_seeded = True

    def save(self) -> torch.Tensor | None:
        return self._generator.get_state() if self._is_seeded else None

    def restore(self, state: torch.Tensor | None, device: object = None) -> None:
        if state is not None:
            self._generator.set_state(state)
        self._is_seeded = state is not None


default = _Default()
ANSWERS: dict[str, Any] = {
    "manual_seed": default.seed,
    "manual_seed_all": default.seed,
    **dict.fromkeys(("seed", "seed_all"), lambda: default.seed(_Generator().seed())),
    "initial_seed": lambda device=None: default().initial_seed(),
    "get_rng_state": lambda device=None: default().get_state(),
    "get_rng_state_all": lambda: [default().get_state()],
    "set_rng_state": lambda new_state, device=None: default.restore(new_state),
    "set_rng_state_all": lambda new_states: default.restore(*new_states),
}


@contextmanager
def fork_rng(
    devices: Any = None, enabled: bool = True, *_args: Any, **_kwargs: Any
) -> Iterator[None]:
    with ExitStack() as undo:
        if enabled:
            undo.callback(torch.default_generator.set_state, torch.default_generator.get_state())
        if enabled and (devices is None or list(devices)):
            undo.callback(default.restore, default.save())
        yield


def patch(undo: ExitStack) -> None:
    """torch's own code is told of no GPU, so it would seed, save and restore only the CPU."""
    undo.callback(default.restore, None)
    # `torch` cannot be given a property: Triton lets a kernel name only plain modules.
    replace(undo, torch, "Generator", Generator)
    wrap(undo, torch.cuda, "manual_seed_all", _seed_all)
    for module in (torch, torch.random):
        wrap(undo, module, "get_rng_state", _get_state)
        wrap(undo, module, "set_rng_state", _set_state)


def _seed_all(usual: Callable[[int], None], seed: int) -> None:
    (default.seed if required_cuda().places_tensors else usual)(seed)


def _get_state(usual: Callable[[], torch.Tensor]) -> torch.Tensor:
    state = usual()
    if torch_is_asking():
        setattr(state, _GPU_STATE, default.save())
    return state


def _set_state(usual: Callable[[torch.Tensor], None], new_state: torch.Tensor) -> None:
    usual(new_state)
    if hasattr(new_state, _GPU_STATE):
        default.restore(getattr(new_state, _GPU_STATE))
