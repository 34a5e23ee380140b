"""What torch.compile needs to be told."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def at_trace_time(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
