"""The weights of a resize."""

class Taps:
    """Which source pixels make each output pixel along one `Axis` of an adapter's plan."""
    def __init__(self, axis: object, source_size: int, resample: str) -> None: ...
