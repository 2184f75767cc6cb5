"""The error for input that cannot be used."""


class InputError(ValueError):
    """Bad data, options or checkpoint. The message names the cause and, if any, the way out."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)
