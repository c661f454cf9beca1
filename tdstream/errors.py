"""Every error that tdstream raises on purpose. Each message names the cause and, where there is one, the cure."""


class TdstreamError(Exception):
    """The base of all the errors below."""


class InputError(TdstreamError, ValueError):
    """Data that cannot be learned or queried. Nothing was changed."""

    def __init__(self, problem: str, *, row: int | None = None, column: str | None = None) -> None:
        place = ([f"row {row}"] if row is not None else []) + ([f"column {column}"] if column else [])
        super().__init__(f"{', '.join(place)}: {problem}" if place else problem)
        self.problem = problem
        self.row = row
        self.column = column

    def at_row(self, row: int | None) -> "InputError":
        """The same error, for a caller that numbers the rows differently or not at all."""
        return type(self)(self.problem, row=row, column=self.column)


class UserCodeError(InputError):
    """The user's own function raised. The cause may be a row, or may pass; nothing was changed."""


class SpecError(TdstreamError, ValueError):
    """A mistake in a spec, or in the arguments of a model or of its features."""


class CapacityError(SpecError):
    """A model that does not fit, or no longer fits, in the memory that this process may use."""


class NoValueError(TdstreamError):
    """No value function fits the data."""


class DivergedError(TdstreamError):
    """TD's weights ran away, and the model has stopped."""


class FormatError(TdstreamError):
    """Stored data that is damaged, or that a later release wrote."""


class UntrustedCodeError(TdstreamError):
    """Stored data names a function that the user has not allowed."""


class ServiceError(TdstreamError):
    """The base of the errors that concern a server or a stream."""


class UnavailableError(ServiceError):
    """The server cannot be reached."""


class NotFoundError(ServiceError):
    """There is no such stream or model."""


class ConflictError(ServiceError):
    """The request contradicts stored data, which was left as it is."""


class NoLearnerError(ServiceError):
    """The request needs a live learner."""


class NoEstimateError(ServiceError):
    """Nothing has been published yet."""


class DeadlineError(ServiceError, TimeoutError):
    """A wait ran out."""
