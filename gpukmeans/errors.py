"""The exceptions that the library adds to Python's own."""


class DeviceError(RuntimeError):
    """The device that was asked for cannot be used. The message says why.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> try:
    ...     result = gpukmeans.fit(X, 2, device="cuda:99")
    ... except gpukmeans.DeviceError:
    ...     result = gpukmeans.fit(X, 2, device="cpu")
    >>> result.device
    'cpu'
    """
