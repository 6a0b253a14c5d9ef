"""The errors that a user can cause and mend. Each message names the cause and stands alone."""


class Error(Exception):
    """The base of every error that ctrserve raises on purpose."""


class InputError(Error, ValueError):
    """A request, an option or a source file cannot be used."""


class FormatError(Error, ValueError):
    """A model folder is damaged, incomplete or written by a newer release."""


class DeviceError(Error, RuntimeError):
    """The device asked for is absent, or computes wrong results."""


class StoreError(Error, RuntimeError):
    """A remote store cannot be reached, or lacks what it should hold. A later try may succeed."""


class NotPushed(StoreError):
    """The store answers, but does not hold a complete copy of the version."""
