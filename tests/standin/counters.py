import ctypes


class Counters(ctypes.Structure):
    """The state of the stand-in. Each field is an int that a test may read and set.

    Attributes:
        used: The bytes of all tensors that are on the device now.
        peak: The most that `used` has been.
        limit: An allocation that would take `used` above this raises `torch.OutOfMemoryError`. 0 is no limit.
        reads: How often the host waited for the device: copies to the host, `item`, `equal`, `nonzero` and the like.
        read_bytes: The size of those reads together.
        dead: 1 after a device-side assert. Every kernel and transfer then raises.
    """

    _fields_ = [(name, ctypes.c_int64) for name in ("used", "peak", "limit", "reads", "read_bytes", "dead")]

    def reset(self):
        """Revive the device, lift its limit, and start counting from now."""
        self.peak = self.used
        self.limit = self.reads = self.read_bytes = self.dead = 0
