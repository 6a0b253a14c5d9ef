"""Work that is launched kernel by kernel once, and afterwards replayed as a CUDA graph."""

from embedding_backend.base.errors import DeviceError
from embedding_backend.gpu.device import Gpu, Launch


class Recording:
    """Work whose buffers and grids never change. Without `graphs`, it is launched anew each time.

    It `admits` if any of its kernels write to the cache.
    """

    def __init__(self, gpu: Gpu, launch: Launch, *, graphs: bool, admits: bool = False) -> None:
        self._gpu, self._launch, self._graphs, self._admits = gpu, launch, graphs, admits
        self._replay: Launch | None = None

    def run(self) -> None:
        """Put the work on the stream. The first time, this compiles any kernel that is new."""
        try:
            (self._replay or self._launch)()
        except Exception as error:
            if not self._admits:
                raise
            # A slot may have its new id but its old row. Whatever the cause, even a lack of memory,
            # this must count as a fault of the device.
            raise DeviceError(f"a CUDA launch failed while rows were admitted: {error}") from error
        self.record()

    def record(self) -> None:
        """Make the graph, if it has not been made. This runs nothing."""
        if self._graphs and self._replay is None:
            self._replay = self._gpu.capture(self._launch)
