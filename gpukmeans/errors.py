"""The exceptions that the library adds to Python's own."""


class DeviceError(RuntimeError):
    """The device that was asked for cannot be used."""
