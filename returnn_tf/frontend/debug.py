"""Record the tensors in the local variables of functions, and find where two implementations part."""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, unknown

__all__ = ["PyTracer", "check_py_traces_rf_to_pt_equal", "compare_traces"]

_Function = Callable[..., Any]
_Locals = Mapping[_Function, Sequence[Mapping[str, Sequence[Any]]]]


class _Place(NamedTuple):
    """One of the values that a variable had in one call of a function. Both count from 0, or from -1 backwards."""

    function: _Function
    call: int
    name: str
    version: int

    def __str__(self) -> str:
        return f"{self.name!r} (value {self.version}) in call {self.call} of {self.function.__qualname__}"

    def value(self, trace: _Locals) -> Any:
        name, _, attributes = self.name.partition(".")
        try:
            variables = trace[self.function][self.call]
            if name not in variables:
                raise unknown(f"variable of {self.function.__qualname__}", name, variables)
            value = variables[name][self.version]
        except LookupError:
            raise UserError(f"the trace does not have {self}.") from None
        return operator.attrgetter(attributes)(value) if attributes else value


class PyTracer:
    """While entered, records each value that the local variables of some functions take.

    `captured_locals[function][call][name]` is the list of a variable's values. Arrays are copied, so a change in place
    gives a new value.

    Args:
        funcs_to_trace_list: The Python functions. For a module, give its class's `__call__` or `forward`.
        capture_type: The types to record; by default rf tensors and the arrays of NumPy and PyTorch.

    Example:
        >>> def double(x):
        ...     y = x * 2
        ...     return y
        >>> with rf.PyTracer([double]) as trace:
        ...     _ = double(rf.convert_to_tensor([1, 2]))
        >>> trace.captured_locals[double][0]["y"][-1].raw_tensor.tolist()
        [2, 4]
    """

    def __init__(self, funcs_to_trace_list: Iterable[_Function], capture_type: Any = None) -> None:
        self.functions = list(funcs_to_trace_list)
        self.capture_type = capture_type
        self.captured_locals: dict[_Function, list[dict[str, list[Any]]]] = {}
        self.order: list[_Place] = []
        self._by_code = {_code(function): function for function in self.functions}
        self._outer: Any = None

    def __enter__(self) -> PyTracer:
        self._outer = sys.gettrace()
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.settrace(self._outer)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        function = self._by_code.get(frame.f_code)
        if function is None:
            return self._outer and self._outer(frame, event, argument)
        calls = self.captured_locals.setdefault(function, [])
        call, bound = len(calls), dict[str, Any]()
        calls.append({})

        def on_line(frame: FrameType, *_: Any) -> Any:
            for name, value in frame.f_locals.items():
                if not self._counts(value):
                    continue
                values = calls[call].setdefault(name, [])
                if bound.get(name) is not value or _has_changed(value, values[-1]):
                    self.order.append(_Place(function, call, name, len(values)))
                    values.append(_snapshot(value))
                    bound[name] = value
            return on_line

        return on_line

    def _counts(self, value: Any) -> bool:
        if self.capture_type is None:
            return isinstance(value, rf.Tensor) or _is_array(value)
        return isinstance(value, self.capture_type)


def compare_traces(
    ours: PyTracer,
    theirs: PyTracer,
    *,
    layouts: Mapping[str, Any] | None = None,
    rtol: float = 1e-4,
    atol: float = 1e-5,
) -> None:
    """Raise an AssertionError that names the first variable whose values differ between two traces.

    The functions pair up by their position in the two lists, and their variables by name. Of a variable that was
    assigned more often on one side, only the last value counts. Padding does not count.

    Args:
        ours: The trace of rf code, run on NumPy.
        theirs: The trace of code for NumPy or PyTorch.
        layouts: For a variable's name, the dims of their array. By default their axes are in the order of ours.
        rtol: The relative tolerance.
        atol: The absolute tolerance.

    Example:
        >>> def activate(x):
        ...     y = rf.relu(x) if isinstance(x, rf.Tensor) else np.abs(x)
        ...     return y
        >>> with rf.PyTracer([activate]) as ours:
        ...     _ = activate(rf.convert_to_tensor([-1, 2]))
        >>> with rf.PyTracer([activate]) as theirs:
        ...     _ = activate(np.array([-1, 2]))
        >>> rf.compare_traces(ours, theirs)
        Traceback (most recent call last):
        AssertionError: 'y' (value 0) in call 0 of activate differs ...
    """
    if len(ours.functions) != len(theirs.functions):
        raise UserError(f"the traces are of {len(ours.functions)} and {len(theirs.functions)} functions.")
    checks = [(*pair, (layouts or {}).get(pair[0].name)) for pair in _same_names(ours, theirs)]
    check_py_traces_rf_to_pt_equal(ours.captured_locals, theirs.captured_locals, checks, rtol=rtol, atol=atol)


def check_py_traces_rf_to_pt_equal(
    trace_rf: _Locals, trace_pt: _Locals, checks: Sequence[Any], *, rtol: float = 1e-4, atol: float = 1e-5
) -> None:
    """Compare listed pairs of variables from two traces, for code whose names differ.

    Args:
        trace_rf: The `captured_locals` of rf code, run on NumPy.
        trace_pt: Those of code for PyTorch or NumPy.
        checks: A list of (our place, their place, their layout). A place is (function, call, name, which value). A
            layout is None, a list of dims or of names of our variables that hold them, or a function that turns their
            array into an rf tensor.
        rtol: The relative tolerance.
        atol: The absolute tolerance.

    Example:
        >>> def ours(x): ...
        >>> def theirs(inputs): ...
        >>> with rf.PyTracer([ours, theirs]) as trace:
        ...     ours(rf.convert_to_tensor([1, 2]))
        ...     theirs(np.array([1, 2]))
        >>> checks = [((ours, 0, "x", -1), (theirs, 0, "inputs", -1), None)]
        >>> rf.check_py_traces_rf_to_pt_equal(trace.captured_locals, trace.captured_locals, checks)
    """
    if not checks:
        raise UserError("there is nothing to compare: the traces have no variable in common.")
    for our_place, their_place, layout in checks:
        here, there = _Place(*our_place), _Place(*their_place)
        tensor, array = here.value(trace_rf), there.value(trace_pt)
        if not isinstance(tensor, rf.Tensor) or not tensor.is_eager:
            raise UserError(f"{here} is no rf tensor with values.", "Trace the model on the NumPy back end.")

        def find_dim(dim: rf.Dim | str, here: _Place = here) -> rf.Dim:
            return here._replace(name=dim, version=-1).value(trace_rf) if isinstance(dim, str) else dim

        if callable(layout):
            array = layout(array, name=there.name, resolve_dim=find_dim)
        dims = array.dims if isinstance(array, rf.Tensor) else [find_dim(dim) for dim in layout or tensor.dims]
        if difference := _difference(tensor, _to_numpy(array), dims, rtol, atol):
            raise AssertionError(f"{here} differs from {there}: {difference}")


def _same_names(ours: PyTracer, theirs: PyTracer) -> Iterator[tuple[_Place, _Place]]:
    partners = dict(zip(ours.functions, theirs.functions, strict=True))
    for place in ours.order:
        partner = partners[place.function]
        calls, their_calls = ours.captured_locals[place.function], theirs.captured_locals.get(partner, [])
        if len(calls) != len(their_calls):
            names = place.function.__qualname__, partner.__qualname__
            raise AssertionError(f"{names[0]} was called {len(calls)} times, but {names[1]} {len(their_calls)} times")
        count, their_count = (len(each[place.call].get(place.name, ())) for each in (calls, their_calls))
        is_last = place.version == count - 1
        if (
            isinstance(place.value(ours.captured_locals), rf.Tensor)
            and their_count
            and (is_last or count == their_count)
        ):
            yield place, place._replace(function=partner, version=their_count - 1 if is_last else place.version)


def _difference(tensor: rf.Tensor, array: np.ndarray, dims: Sequence[rf.Dim], rtol: float, atol: float) -> str | None:
    ours = tensor.copy_transpose(dims)
    values = np.asarray(ours.raw_tensor)
    if values.shape != array.shape:
        return f"the shapes are {values.shape} for {list(dims)}, and {array.shape}"
    is_real = rf.ones(dims, dtype="int32").copy_masked(0).copy_transpose(dims).raw_tensor == 1
    wrong = np.argwhere(is_real & ~np.isclose(values, array, rtol=rtol, atol=atol))
    if not len(wrong):
        return None
    first = tuple(wrong[0].tolist())
    return (
        f"{len(wrong)} of {is_real.sum()} values, first at {first} of {list(dims)}: {values[first]} and {array[first]}"
    )


def _code(function: _Function) -> CodeType:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        raise UserError(f"{function!r} is no Python function.", "For a module, trace its class's __call__ or forward.")
    return code


def _is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def _snapshot(value: Any) -> Any:
    if not _is_array(value):
        return value
    return value.copy() if isinstance(value, np.ndarray) else value.detach().clone()


def _has_changed(value: Any, snapshot: Any) -> bool:
    return _is_array(value) and _to_numpy(value).tobytes() != _to_numpy(snapshot).tobytes()


def _to_numpy(value: Any) -> np.ndarray:
    if isinstance(value, rf.Tensor):
        return np.asarray(value.raw_tensor)
    if hasattr(value, "detach"):
        # NumPy lacks some of PyTorch's float types.
        value = (value.double() if value.is_floating_point() else value).detach().cpu().numpy()
    return np.asarray(value)
