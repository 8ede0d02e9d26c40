"""What the Triton kernels share: rounding, tile products, and the one place that launches."""

from typing import Any

import torch
import triton
import triton.language as tl

# Triton's interpreter truncates casts to bfloat16 and multiplies its raw bits; `narrow` and `dot` make up for it.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Without `maxnreg`, ptxas now and then spills a few words to fit one more program on an SM.
OPTIONS: dict[str, Any] = {"num_warps": 4, "num_stages": 2, "maxnreg": 255}
ALWAYS = {"enable_fp_fusion": True}  # a multiply and an add as one instruction, which Triton 3.10 will not assume
DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def _interpreted_loop(*bounds: Any, **_: Any) -> range:
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


# For a loop with run-time bounds, which Triton 3.6's interpreter cannot read.
loop: Any = _interpreted_loop if INTERPRETED else tl.range


def _mend_interpreted_masks() -> None:
    """The interpreter spreads a comparison of two scalars in its operands' dtype, which 3.9 then refuses as a mask."""
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    splat = interpreter_builder.create_splat

    def splat_as_asked(kind: Any, scalar: Any) -> Any:
        return splat(kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    interpreter_builder.create_splat = splat_as_asked


if INTERPRETED:
    _mend_interpreted_masks()


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Launches on the first argument's device. Grids are flat: only their first axis may exceed 65,535."""
    if programs:
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](*arguments, **constants, **ALWAYS)


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def dot_size(size: int) -> int:
    """The tile side that holds `size` in a `tl.dot`: a power of two, at least 16."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Casts, rounding to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """total + a b, with operands rounded to `dtype` and a float32 sum. Float32 operands stay float32, not TF32."""
    a, b = narrow(a, dtype), narrow(b, dtype)
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def load_matrix(
    base: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: int,
    COLUMNS: int,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """A zero-padded tile of a small ROWS × COLUMNS matrix, which is stored densely, or its transpose is."""
    offsets = rows[:, None] + columns[None, :] * ROWS if TRANSPOSED else rows[:, None] * COLUMNS + columns[None, :]
    return tl.load(base + offsets, (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :], 0.0)


@triton.jit
def load_row(base: tl.tensor, columns: tl.tensor, COLUMNS: int) -> tl.tensor:
    """A zero-padded piece of a vector in float32, as one row that broadcasts over a tile."""
    return tl.load(base + columns, columns < COLUMNS, 0.0).to(tl.float32)[None, :]


@triton.jit
def project_down(
    x_rows: tl.tensor,
    live: tl.tensor,
    keep: tl.tensor,
    keep_rows: tl.tensor,
    weight: tl.tensor,
    K: tl.constexpr,
    R: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """(x ⊙ keep) · weight in float32, for the live rows that start at `x_rows` and a K × R weight.

    `keep` is None, or a dense mask in which those rows have the numbers `keep_rows`.
    """
    total = tl.zeros((x_rows.shape[0], BLOCK_R), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        inside = live[:, None] & (k < K)[None, :]
        x = tl.load(x_rows[:, None] + k[None, :], inside, 0.0)
        if keep is not None:
            x = tl.where(tl.load(keep + keep_rows[:, None] * K + k[None, :], inside, 0) != 0, x.to(tl.float32), 0.0)
        total = dot(x, load_matrix(weight, k, tl.arange(0, BLOCK_R), K, R, TRANSPOSED), total, dtype)
    return total
