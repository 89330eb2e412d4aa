"""TensorRT's log, which holds the reason for each failure and the list of compiled kernels."""

from __future__ import annotations

import logging
import re
from functools import cache
from typing import Any, NoReturn

from bytefusion.engines.tensorrt.listing import BOOKKEEPING

log = logging.getLogger(__name__)

_KERNEL = re.compile(rf"^Name: .*, LayerType: (?!{BOOKKEEPING}).*$", re.MULTILINE)
_MEMORY = re.compile(r"Total (Weights|Activation) Memory: ([0-9]+)")


class Log:
    def __init__(self, trt: Any) -> None:
        self._errors: list[str] = []
        self.kernels: list[str] = []
        self.memory: dict[str, int] = {}  # bytes of "Weights" and of "Activation"
        receive = self._receive

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                receive(int(severity) <= int(trt.ILogger.Severity.ERROR), message)

        self.logger = Logger()

    def _receive(self, error: bool, message: str) -> None:
        if error:
            self._errors.append(message)
        elif "LayerType: " in message:
            self.kernels += _KERNEL.findall(message)
        elif figure := _MEMORY.search(message):
            self.memory[figure[1]] = int(figure[2])
        log.debug("%s", message)

    def clear(self) -> None:
        self._errors.clear()
        self.kernels.clear()
        self.memory.clear()

    def check(self, succeeded: object, call: str) -> None:
        """TensorRT reports a failure by returning False or None, and logs why."""
        if succeeded is None or succeeded is False:
            raise RuntimeError(f"{call} failed: {' '.join(self._errors[-3:]) or 'no reason given'}")

    def parser_failed(self, parser: Any, call: str) -> NoReturn:
        """The ONNX parser keeps a list of its own."""
        reasons = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
        self.check(bool(reasons), call)
        raise RuntimeError(f"{call} failed: {reasons}")


@cache
def log_of(trt: Any) -> Log:
    """TensorRT keeps the first logger that it is given, so a process has one."""
    return Log(trt)
