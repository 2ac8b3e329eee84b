"""What goes wrong other than a bad argument, which raises ValueError or TypeError."""


class CliqueError(RuntimeError):
    """Joining or an operation failed. `culprit` is the rank that it blames, if any."""

    def __init__(self, message: str, culprit: int | None = None) -> None:
        super().__init__(message)
        self.culprit = culprit


class ServiceError(RuntimeError):
    """The service said no, with an HTTP `status` and a `code` such as "no_fit", or said nothing."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
