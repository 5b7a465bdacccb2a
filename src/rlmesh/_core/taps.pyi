from typing import Any

class Taps:
    def __init__(self, axis: Any, source_size: int, resample: str) -> None: ...
