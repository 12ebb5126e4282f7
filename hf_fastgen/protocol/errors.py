"""Why a request gets no reply, in the shape of OpenAI's errors."""

import contextlib
from collections.abc import Iterator
from typing import Any


class RequestError(ValueError):
    """`param` names the parameter at fault, and `status` is that of HTTP."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class TooLong(RequestError):
    """A prompt and its reply do not fit the model."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param, "context_length_exceeded")


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    """Takes an error for the fault of that parameter."""
    try:
        yield
    except RequestError as error:
        error.param = error.param or param
        raise
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise RequestError(str(error), param) from error
