# Address, dtype code, rows, columns, row stride, column stride.
type _Matrix = tuple[int, ...]

TILE_WIDTH: int

def variants() -> tuple[str, ...]: ...
def project(
    variant: str,
    threads: int,
    weight: _Matrix,
    hidden: _Matrix,
    out: _Matrix,
    bias: int,
    targets: int,
    target_activations: int,
    floors: int,
    sums: int,
    start: int,
    squash: float,
    bits_gain: float,
    headroom: int,
    stats: bool,
    tilt: int = 0,
) -> None: ...
def multiply(variant: str, threads: int, left: _Matrix, right: _Matrix, out: _Matrix, add: bool) -> None: ...
