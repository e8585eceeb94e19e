"""Under `spill`, an optimiser's state is cold memory, and the end of its step the time to move it.

Nothing else uses the state during a step, and each step reads it only once.
"""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from pagepool import _native, _regions, _shared
from pagepool._errors import Error
from pagepool._native import RawRegion

REGION = "optimizer state"


class _Steps:
    """Rebalances once in each round of the program's optimisers, while none is in a step."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running = 0
        self._is_due = False
        self._stepped: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def one_of(self, optimizer: Optimizer) -> Iterator[None]:
        with self._lock:
            if self._running == 0 and id(optimizer) in self._stepped:
                self._is_due = True
                self._stepped.clear()
            self._stepped[id(optimizer)] = optimizer
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1
        with self._lock:
            if self._running == 0 and self._is_due:
                self._is_due = False
                _rebalance()


_steps = _Steps()
# For each optimiser, the parameters for which a step has made no state, as with plain SGD.
_stateless: weakref.WeakKeyDictionary[Optimizer, set[int]] = weakref.WeakKeyDictionary()


def watch() -> None:
    """Call it once."""
    add_hooks, load = Optimizer.profile_hook_step, Optimizer.load_state_dict

    def add_hooks_and_ours(step: Callable[..., Any]) -> Callable[..., Any]:
        # Each class gets here with its first instance.
        return add_hooks(_with_cold_state(step) if _native.may_spill() else step)

    @functools.wraps(load)
    def load_state_dict(optimizer: Optimizer, state_dict: Any) -> None:
        if not _native.may_spill() or RawRegion.current()[0] is not None:
            return load(optimizer, state_dict)
        # These may be in a graph, and are cold already.
        earlier = {tensor.data_ptr() for tensor in _state_on_device(optimizer)}
        load(optimizer, state_dict)
        with torch.no_grad(), _regions.current(_region(), None):
            for tensor in _state_on_device(optimizer):
                if tensor.data_ptr() not in earlier:
                    # In place, as the caller's checkpoint may have the same tensor.
                    tensor.data = tensor.clone()

    Optimizer.profile_hook_step = staticmethod(add_hooks_and_ours)  # type: ignore[method-assign,assignment]
    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign,assignment]


def _region() -> RawRegion:
    return _regions.declare(REGION, discard=False, cold=True)


def _with_cold_state(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def cold_step(optimizer: Optimizer, *arguments: Any, **options: Any) -> Any:
        # The second also covers a forked child, whose pools are lost.
        if torch.compiler.is_compiling() or not torch.cuda.is_initialized():
            return step(optimizer, *arguments, **options)
        with _steps.one_of(optimizer):
            closure = arguments[0] if arguments else options.get("closure")
            outer = RawRegion.current()
            # A region of the program's own comes first, as it may mean to pause that.
            if outer[0] is not None or not _lacking_state(optimizer, callable(closure)):
                return step(optimizer, *arguments, **options)
            if callable(closure) and arguments:
                arguments = (_regions.current(*outer)(closure), *arguments[1:])
            elif callable(closure):
                options["closure"] = _regions.current(*outer)(closure)
            with _regions.current(_region(), outer[1]):
                result = step(optimizer, *arguments, **options)
            _stateless.setdefault(optimizer, set()).update(_lacking_state(optimizer, False))
            return result

    return cold_step


def _lacking_state(optimizer: Optimizer, has_closure: bool) -> list[int]:
    """The parameters that a step may make state for. Other steps make only hot temporaries."""
    stateless = _stateless.get(optimizer, ())
    return [
        id(parameter)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if not optimizer.state.get(parameter)
        and id(parameter) not in stateless
        and (parameter.requires_grad if has_closure else parameter.grad is not None)
    ]


def _state_on_device(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """Its plain tensors that have their memory to themselves."""
    for state in optimizer.state.values():
        for value in state.values() if isinstance(state, dict) else ():
            is_plain = type(value) is torch.Tensor and value.layout == torch.strided
            if is_plain and value.is_cuda and value.untyped_storage().nbytes() == value.nbytes:
                yield value


def _rebalance() -> None:
    for pool in _shared.existing_pools():
        try:
            pool._raw.rebalance(_region())
        except Error as error:
            # The run can go on, if slowly, as long as the state has memory.
            pool.resume(REGION)
            warnings.warn(f"the optimiser's state stays put: {error}", RuntimeWarning, stacklevel=1)
