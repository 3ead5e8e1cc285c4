"""NGSI's errors. The name of each class is the `error` of its response."""


class NgsiError(Exception):
    status: int


class BadRequest(NgsiError):
    status = 400


class ParseError(NgsiError):
    status = 400


class Forbidden(NgsiError):
    status = 403


class NotFound(NgsiError):
    status = 404


class MethodNotAllowed(NgsiError):
    status = 405


class NotAcceptable(NgsiError):
    status = 406


class TooManyResults(NgsiError):
    status = 409


class RequestEntityTooLarge(NgsiError):
    status = 413


class NoResourcesAvailable(NgsiError):
    status = 413


class UnsupportedMediaType(NgsiError):
    status = 415


class Unprocessable(NgsiError):
    status = 422


class PartialUpdate(NgsiError):
    status = 422


class NotSupportedQuery(NgsiError):
    status = 422


class InternalServerError(NgsiError):
    status = 500


class ServiceUnavailable(NgsiError):
    status = 503


def shown(text: str) -> str:
    """A user's text for a description: quoted, escaped and short."""
    return ascii(text if len(text) <= 80 else text[:77] + "...")
