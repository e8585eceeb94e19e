"""Under `spill`, an optimiser's state is cold memory, and the end of its step the time to move it.

Nothing else uses the state during a step, and each step reads it only once.
"""

import contextlib
import dataclasses
import functools
import inspect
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


@dataclasses.dataclass
class _Notes:
    """What is known of one optimiser."""

    stateless: set[int] = dataclasses.field(default_factory=set)
    """The ids of the parameters for which a step has made no state, as with plain SGD."""
    adopted: set[int] = dataclasses.field(default_factory=set)
    """The addresses of the tensors that its last load took as they were, until its next step."""


_steps = _Steps()
# By id, as an optimiser need not be hashable.
_notes: dict[int, _Notes] = {}


def watch() -> None:
    """Call it once."""
    add_hooks, load = Optimizer.profile_hook_step, Optimizer.load_state_dict

    # Each class gets here with its first instance.
    def add_hooks_and_ours(step: Callable[..., Any]) -> Callable[..., Any]:
        # It refers to little, since cloudpickle copies it with a class that it cannot import.
        @functools.wraps(step)
        def cold_step(optimizer: Optimizer, /, *arguments: Any, **options: Any) -> Any:
            return _run_step(step, optimizer, arguments, options)

        return add_hooks(cold_step if _native.may_spill() else step)

    @functools.wraps(load)
    def load_state_dict(optimizer: Optimizer, state_dict: Any) -> None:
        if not _is_watched() or not _native.may_spill() or RawRegion.current()[0] is not None:
            return load(optimizer, state_dict)
        offered = _addresses_in(state_dict.get("state")) - _addresses_in(optimizer.state)
        with _regions.current(_region(), None):
            load(optimizer, state_dict)
        _notes_on(optimizer).adopted = offered

    Optimizer.profile_hook_step = staticmethod(add_hooks_and_ours)  # type: ignore[method-assign,assignment]
    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign,assignment]


def _is_watched() -> bool:
    # CUDA does not count as started in a forked child, whose pools are lost.
    return not torch.compiler.is_compiling() and torch.cuda.is_initialized()


def _region() -> RawRegion:
    return _regions.declare(_regions.OPTIMIZER_STATE, discard=False, cold=True)


def _notes_on(optimizer: Optimizer) -> _Notes:
    if id(optimizer) not in _notes:
        weakref.finalize(optimizer, _notes.pop, id(optimizer), None)
    return _notes.setdefault(id(optimizer), _Notes())


def _run_step(
    step: Callable[..., Any], optimizer: Optimizer, arguments: Any, options: dict[str, Any]
) -> Any:
    if not _is_watched():
        return step(optimizer, *arguments, **options)
    with _steps.one_of(optimizer):
        notes, outer = _notes_on(optimizer), RawRegion.current()
        if notes.adopted:
            _copy_into_region(optimizer, notes.adopted)
            notes.adopted = set()
        closure = arguments[0] if arguments else options.get("closure")
        # The step may want more of any other callable than to call it.
        has_closure = inspect.isroutine(closure) or isinstance(closure, functools.partial)
        # A region of the program's own comes first, as it may mean to pause that.
        if outer[0] is not None or not _lacking_state(optimizer, has_closure):
            return step(optimizer, *arguments, **options)
        if has_closure and callable(closure):
            outside = _regions.current(*outer)(closure)
            arguments = (outside, *arguments[1:]) if arguments else arguments
            options = options if arguments else {**options, "closure": outside}
        with _regions.current(_region(), outer[1]):
            result = step(optimizer, *arguments, **options)
        notes.stateless.update(_lacking_state(optimizer, False))
        return result


def _lacking_state(optimizer: Optimizer, has_closure: bool) -> list[int]:
    """The parameters that a step may make state for. Other steps make only hot temporaries."""
    stateless = _notes_on(optimizer).stateless
    return [
        id(parameter)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if isinstance(state := optimizer.state.get(parameter, {}), dict)
        and not state
        and id(parameter) not in stateless
        and (parameter.requires_grad if has_closure else parameter.grad is not None)
    ]


def _places_in(states: object) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Where an optimiser's state has plain tensors on a device: each as a dict and a key."""
    for state in states.values() if isinstance(states, dict) else ():
        for key in list(state) if isinstance(state, dict) else ():
            is_plain = type(state[key]) is torch.Tensor and state[key].layout == torch.strided
            if is_plain and state[key].is_cuda:
                yield state, key


def _addresses_in(states: object) -> set[int]:
    return {state[key].data_ptr() for state, key in _places_in(states)}


def _copy_into_region(optimizer: Optimizer, addresses: set[int]) -> None:
    """Replaces the state at these addresses with cold copies, where nothing else could notice."""
    if _regions.are_used or torch.cuda.is_current_stream_capturing():
        return
    with torch.no_grad(), _regions.current(_region(), None):
        for state, key in _places_in(optimizer.state):
            if state[key].data_ptr() in addresses and not _has_alias(state[key]):
                original = weakref.ref(state[key])
                state[key] = state[key].clone()
                if (kept_elsewhere := original()) is not None:
                    state[key] = kept_elsewhere


def _has_alias(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    # The tensor and `storage` are two users.
    return torch._C._storage_Use_Count(storage._cdata) > 2


def _rebalance() -> None:
    for pool in _shared.existing_pools():
        try:
            pool._raw.rebalance(_region())
        except Error as error:
            # The run can go on, if slowly, as long as the state has memory.
            pool.resume(_regions.OPTIMIZER_STATE)
            warnings.warn(f"the optimiser's state stays put: {error}", RuntimeWarning, stacklevel=1)
