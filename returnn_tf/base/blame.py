"""Whose fault an exception is. The user's mistakes become a `UserError`; our own bugs keep their traceback.

The traceback decides. Frames of libraries count for whoever called the library, and of the rest, the innermost frame
has the blame. If that is one of ours, the user has it only for a call that we refuse.
"""

from __future__ import annotations

import dis
import inspect
import linecache
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType, FunctionType, TracebackType
from typing import Any

from returnn_tf.base.annotations import misfit
from returnn_tf.base.config_formats import place
from returnn_tf.base.errors import UserError

__all__ = [
    "CONFIG_CODE",
    "as_mistake",
    "calling_line",
    "cause_of",
    "config_mistakes",
    "is_mistake",
    "is_refused_by_library",
    "user_code",
    "wrong_keyword",
]

CONFIG_CODE = "__config_code__"
"""A global variable of this name marks a module, or the namespace of a config, as the user's code."""

_ARRAY_LIBRARIES = "tensorflow", "keras", "numpy"
_SHELL = "returnn_tf.compat.", "returnn_tf.tensor.axis_positions"
_REFUSALS = AttributeError, ImportError, IndexError, NotImplementedError, ValueError
_UNPACKING_CALL = "CALL_FUNCTION_EX"  # the instruction for f(*arguments, **options)
_WRONG_CALL = re.compile(r"(\S+)\(\) (got an unexpected keyword|got multiple values|missing \d+ required|takes )")


@contextmanager
def config_mistakes() -> Iterator[None]:
    """Report what config code raises in the block as a mistake at its line. Other exceptions pass."""
    try:
        yield
    except Exception as error:
        if (mistake := as_mistake(error)) and mistake is not error:
            raise mistake from error
        raise


@contextmanager
def user_code(where: str) -> Iterator[None]:
    """Around a call of a function or an expression that the user gave, which may also be from an installed package.

    What it raises becomes a `UserError` at `where`. A bug in a function of ours that it calls passes.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if mistake := as_mistake(error, calls_user_code=True):
            mistake.where.insert(0, where)
            raise mistake from error
        raise


def as_mistake(error: BaseException, *, calls_user_code: bool = False) -> UserError | None:
    """`error` as the user's mistake, with the line of the config if there is one. None if it is not theirs.

    With `calls_user_code`, code that is neither ours nor Python's nor an array library's is the user's too.
    """
    steps = _steps(error)
    theirs = [n for n, step in enumerate(steps) if _is_config_code(step.tb_frame)]
    in_files = [steps[n] for n in theirs if CONFIG_CODE in steps[n].tb_frame.f_globals]
    line = (in_files[-1].tb_frame.f_code.co_filename, in_files[-1].tb_lineno) if in_files else None
    if isinstance(error, UserError):
        error.where = error.where or ([place(*line)] if line else [])
        return error
    if calls_user_code:
        theirs = [n for n, step in enumerate(steps) if n in theirs or _is_foreign(step.tb_frame)]
    called = [step for step in steps[theirs[-1] + 1 if theirs else 0 :] if _is_ours(step.tb_frame)]
    if called and _is_in_users_text_or_call(error, called[-1].tb_frame):
        cause: str | None = cause_of(error)
    elif theirs:
        cause = _refusal(error, called) if called else cause_of(error)
    else:
        cause = None
    if cause and line:
        return UserError(cause, linecache.getline(*line).strip(), place(*line))
    return UserError(cause) if cause else None


def calling_line() -> tuple[str | None, str]:
    """The place and the text of the line of the user's code that has called us. It may be in an installed package."""
    frame: FrameType | None = sys._getframe()
    while frame and not (CONFIG_CODE in frame.f_globals or _is_foreign(frame)):
        frame = frame.f_back
    if not frame:
        return None, ""
    path, number = frame.f_code.co_filename, frame.f_lineno
    where = place(path, number) if CONFIG_CODE in frame.f_globals else f"file {path!r}, line {number}"
    return where, linecache.getline(path, number).strip()


def is_refused_by_library(error: BaseException) -> bool:
    """Whether TensorFlow, NumPy or a native op found fault with values that we passed on, such as their shapes."""
    frames = [step.tb_frame for step in _steps(error)]
    if frames and str(frames[-1].f_globals.get("__name__")).startswith("returnn_tf.native_ops."):
        return _instruction(_steps(error)[-1]) == "RAISE_VARARGS" and isinstance(error, ValueError | TypeError)
    last = max((n for n, frame in enumerate(frames) if _is_ours(frame)), default=-1)
    packages = {_package(frame) for frame in frames[last + 1 :]} - set(sys.stdlib_module_names)
    is_of_tensorflow = type(error).__module__.startswith("tensorflow.")
    is_about_values = is_of_tensorflow or isinstance(error, ValueError | TypeError | IndexError | OverflowError)
    return is_about_values and not packages.isdisjoint(_ARRAY_LIBRARIES) and not _WRONG_CALL.match(str(error))


def is_mistake(error: BaseException) -> bool:
    """For code that tries the user's function out: whether its failure may be set aside, because it is no bug."""
    return isinstance(error, UserError) or bool(as_mistake(error, calls_user_code=True)) or is_refused_by_library(error)


def wrong_keyword(error: BaseException, options: Mapping[str, Any]) -> str | None:
    """A sentence on one of the user's `options` that a function on the way to `error` cannot take as a keyword."""
    steps = _steps(error)
    if options and isinstance(error, TypeError) and (call := _WRONG_CALL.match(str(error))):
        is_named = call[2].startswith("missing") or any(f"'{name}'" in str(error) for name in options)
        return cause_of(error) if is_named and _instruction(steps[-1]) == _UNPACKING_CALL else None
    for frame in (step.tb_frame for step in steps if _is_ours(step.tb_frame)):
        if function := _function_of(frame):
            names = inspect.getfullargspec(function).kwonlyargs
            if wrong := misfit({name: options[name] for name in names if name in options}, function):
                return wrong
    return None


def cause_of(error: BaseException) -> str:
    """The type of an exception and the start of its message, without TensorFlow's dump of the op."""
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    text = "\n".join(text.strip().split(" for '{{node")[0].splitlines()[:3])
    return f"{type(error).__name__}: {text:.400}".removesuffix(": ")


def _refusal(error: BaseException, called: list[TracebackType]) -> str | None:
    """Why our code could not do what the user's code asked of it. None for a failure that the call does not explain."""
    frames = [step.tb_frame for step in called]
    entry = next((frame for frame in frames if not frame.f_code.co_flags & inspect.CO_VARARGS), frames[0])
    if wrong := _wrong_argument(entry):
        return wrong
    if frames[-1].f_code.co_name in ("config_import", "exec_module"):  # What it imports has failed.
        return cause_of(error)
    instruction = _instruction(called[-1]) if called[-1].tb_next is None else None
    is_deliberate = instruction == "RAISE_VARARGS" and isinstance(error, _REFUSALS)
    is_passed_on = instruction == _UNPACKING_CALL and isinstance(error, TypeError) and _WRONG_CALL.match(str(error))
    # The shell's functions have RETURNN's signatures, and count axes by position without checking them.
    is_in_shell = all(frame.f_globals["__name__"].startswith(_SHELL) for frame in frames)
    is_bad_value = is_in_shell and isinstance(error, ValueError | IndexError)
    reasons = is_deliberate, is_passed_on, is_bad_value, isinstance(error, OSError), is_refused_by_library(error)
    return cause_of(error) if any(reasons) else None


def _is_in_users_text_or_call(error: BaseException, frame: FrameType) -> bool:
    """Whether our `frame` failed to compile an expression, or to call a function of the user's as the manual says."""
    if isinstance(error, SyntaxError):
        return error.filename in ("<string>", "<unknown>")
    if not (isinstance(error, TypeError) and (wrong_call := _WRONG_CALL.match(str(error)))):
        return False
    for each in _reachable(frame):
        definitions = [each] if inspect.isroutine(each) else (each if isinstance(each, type) else type(each)).__mro__
        for definition in definitions:
            is_callee = f"{wrong_call[1]}.".startswith(f"{getattr(definition, '__qualname__', '')}.")
            if is_callee and _is_users_package(str(definition.__module__).partition(".")[0]):
                return True
    return False


def _wrong_argument(frame: FrameType) -> str | None:
    """A sentence on an argument of the call in `frame` that does not fit its annotation."""
    function = _function_of(frame)
    if not function or function.__code__ is not frame.f_code:
        return None
    # A variable that the function assigns to may no longer hold the argument.
    assigned = {each.argval for each in dis.get_instructions(frame.f_code) if each.opname.startswith("STORE_")}
    wrong = misfit({key: value for key, value in frame.f_locals.items() if key not in assigned}, function)
    return wrong and f"{function.__qualname__.removesuffix('.__init__')}: {wrong}"


def _function_of(frame: FrameType) -> FunctionType | None:
    """The function or method that runs in `frame`, or that defines the local function which does."""
    methods = [each for cls in type(frame.f_locals.get("self")).__mro__ for each in vars(cls).values()]
    for each in filter(inspect.isfunction, [*frame.f_globals.values(), *methods]):
        function = inspect.unwrap(each)
        if inspect.isfunction(function) and any(frame.f_code is code for code in _code_in(function)):
            return function
    return None


def _code_in(function: FunctionType) -> list[Any]:
    return [function.__code__, *function.__code__.co_consts]


def _reachable(frame: FrameType) -> Iterator[Any]:
    """The local variables of a frame, and their attributes."""
    for value in list(frame.f_locals.values()):
        yield value
        yield from list(getattr(value, "__dict__", {}).values())


def _steps(error: BaseException) -> list[TracebackType]:
    """Without the functions of ours that only pass a library's own calls on. They set `__tracebackhide__`."""
    steps, step = [], error.__traceback__
    while step:
        if "__tracebackhide__" not in step.tb_frame.f_code.co_varnames:
            steps.append(step)
        step = step.tb_next
    return steps


def _instruction(step: TracebackType) -> str:
    return dis.opname[step.tb_frame.f_code.co_code[step.tb_lasti]]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_ours(frame: FrameType) -> bool:
    return _package(frame) == "returnn_tf"


def _is_config_code(frame: FrameType) -> bool:
    """An expression that a config gives as text runs in a namespace without a name."""
    return CONFIG_CODE in frame.f_globals or "__name__" not in frame.f_globals


def _is_foreign(frame: FrameType) -> bool:
    return _is_users_package(_package(frame))


def _is_users_package(name: str) -> bool:
    return name not in ("returnn_tf", "tree", *_ARRAY_LIBRARIES) and name not in sys.stdlib_module_names
