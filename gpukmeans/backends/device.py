"""What the memory budget and rows in parts need of a device.

`placement/devices.py` has the CPU and the GPU. A device can be pickled, and so sent to a worker.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Device(Protocol):
    is_host: bool  # whether its memory is the process's own

    @property
    def name(self) -> str:
        """The value of `device=` that selects it."""

    @property
    def host(self) -> "Device":
        """The CPU."""

    @property
    def new_rows(self) -> Callable[..., Any]:
        """The constructor of its resident rows, with the arguments of `ResidentRowsBase`."""

    def activate(self) -> AbstractContextManager["Device"]:
        """Make it current in this thread. "The current GPU" yields a GPU with a fixed number."""

    def background_copies(self) -> AbstractContextManager[None]:
        """Let a helper thread's copies overlap the kernels. They are complete on exit."""

    def free_bytes(self) -> int: ...

    def screen_bytes(self, width: int) -> int:
        """The bytes for each row that one pass needs in order to use the fastest screen."""

    def reads_in_place(self, values: Any) -> bool:
        """Whether its kernels can read the values without a copy."""

    def send(self, values: Any, threads: int = 1) -> Any:
        """The values as an array that its kernels can read. Any thread may call this.

        Lazy values, such as a Dask array, are computed first.
        """
