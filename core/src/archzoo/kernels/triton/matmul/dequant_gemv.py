"""Dot products with quantised weights on CUDA cores. A thread loads a span: 16 bytes of codes.

Codes are read as 32-bit words and never converted. An integer code is masked in place and the word
is read as a denormal float, which is exactly proportional to the code. An E2M1 code's sign is moved
to a float's sign, and its other bits to either side of the exponent's lowest bit, which is
proportional too. The activation is scaled by the missing power of two.
"""

from typing import Any

import triton
import triton.language as tl

from archzoo.kernels.triton.matmul.dequant import scale_value

INPUT_SHIFT = tl.constexpr(90)
"""Activations are multiplied by 2^90, so that their products with denormals are normal floats."""


@triton.jit
def load_spans(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    starts: tl.tuple,
    FIRST: tl.constexpr,
    SPANS: tl.constexpr,
    GROUPS: tl.constexpr,
    THREADS: tl.constexpr,
) -> Any:
    """For each row and each span from `FIRST`: its four words, its scale and its zero.

    A row has `SPANS` spans in each of the matrices that begin at the rows `starts`. For NVFP4, a
    span has two scales in an int16, and its row's scale.
    """
    END: tl.constexpr = len(starts) * SPANS
    at = 4 * FIRST + tl.arange(0, 4 * THREADS)[None, :]
    span = tl.minimum(FIRST + tl.arange(0, THREADS), END - 1)[None, :]
    LOW: tl.constexpr = FIRST // SPANS
    word_shift, span_shift = (starts[LOW] - LOW) * (4 * SPANS), (starts[LOW] - LOW) * GROUPS
    row_shift = starts[LOW] + tl.zeros_like(span)
    for j in tl.static_range(LOW + 1, (min(FIRST + THREADS, END) - 1) // SPANS + 1):
        word_shift = tl.where(at // (4 * SPANS) >= j, (starts[j] - j) * (4 * SPANS), word_shift)
        span_shift = tl.where(span >= j * SPANS, (starts[j] - j) * GROUPS, span_shift)
        row_shift = tl.where(span >= j * SPANS, starts[j], row_shift)
    pointers = words + row * (4 * SPANS) + (at + word_shift)
    loaded = tl.load(pointers, at < 4 * END, 0, eviction_policy="evict_first")
    group = row * GROUPS + (span // (SPANS // GROUPS) + span_shift)
    group = tl.reshape(group, (row.shape[0] * THREADS,))
    if scales.dtype.element_ty == tl.int8:
        scale = tl.load(scales.to(tl.pointer_type(tl.int16)) + group)
        zero = tl.load(zeros + tl.reshape(row + row_shift, (row.shape[0] * THREADS,)))
    else:
        scale = tl.load(scales + group)
        zero = scale if zeros is None else tl.load(zeros + group)
    return loaded, scale, zero


@triton.jit
def load_eight(vector: tl.tensor, column: tl.tensor, valid: tl.tensor) -> tl.tensor:
    at = column[:, None] + tl.arange(0, 8)[None, :]
    return tl.load(vector + at, mask=valid[:, None], other=0.0).to(tl.float32)


@triton.jit
def _quarters(x: tl.tensor) -> Any:
    """The four entries of a [..., 2, 2] tensor's last two axes, in order."""
    even, odd = tl.split(x)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _term(words: tl.tensor, x: tl.tensor, j: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """The j-th code of each word times `x`, and times the power of two in `span_products`."""
    if KIND == "fp8":
        code = (words >> 8 * j).to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
        product = code.to(tl.float32) * x[None, :]
    elif KIND == "mxfp4" or KIND == "nvfp4":
        # One select puts the signs of every other byte's two codes six bits ahead of the rest.
        signs, rest = (words, words >> 6) if j % 4 >= 2 else (words << 8, words << 2)
        apart = rest ^ ((rest ^ signs) & -0x77FF7800)  # 0x88008800
        code = (apart << 4 * ((7 - j) & 5)) & -0x7E400000  # 0x81C00000
        product = code.to(tl.float32, bitcast=True) * (x * 2.0**INPUT_SHIFT)[None, :]
    else:
        BITS: tl.constexpr = 4 if KIND == "int4" else 8
        SHIFT: tl.constexpr = 8 if BITS * j >= 24 else 0  # above that lies the exponent
        LOW: tl.constexpr = BITS * j - SHIFT
        code = ((words >> SHIFT) & ((2**BITS - 1) << LOW)).to(tl.float32, bitcast=True)
        product = code * (x * 2.0 ** (INPUT_SHIFT - LOW))[None, :]
    return product


@triton.jit
def span_products(
    spans: tl.tuple, inputs: tl.tuple, KIND: tl.constexpr, ZEROS: tl.constexpr
) -> tl.tensor:
    """[rows, threads], from what `load_spans` gave and each span's inputs in pieces of eight."""
    words, scale, zero = spans
    ROWS: tl.constexpr = words.shape[0]
    THREADS: tl.constexpr = words.shape[1] // 4
    PER_WORD: tl.constexpr = 2 * len(inputs)
    if KIND == "int8":
        words ^= -0x7F7F7F80  # 0x80808080: adds 128 to each code
    quarters = _quarters(tl.reshape(words, (ROWS, THREADS, 2, 2)))
    products, sums = tl.zeros((ROWS, THREADS), tl.float32), tl.zeros((THREADS,), tl.float32)
    for piece in tl.static_range(len(inputs)):
        if KIND == "nvfp4" and piece == 2:
            first_group, products = products, tl.zeros_like(products)
        sums += tl.sum(inputs[piece], 1)
        even, odd = tl.split(tl.reshape(inputs[piece], (THREADS, 2, 2, 2)))
        columns = _quarters(even) + _quarters(odd)
        for j in tl.static_range(8):
            word = quarters[(8 * piece + j) // PER_WORD]
            products += _term(word, columns[j % 2 * 4 + j // 2], j % PER_WORD, KIND)
    scale, zero = tl.reshape(scale, (ROWS, THREADS)), tl.reshape(zero, (ROWS, THREADS))
    if KIND == "nvfp4":
        products *= scale_value((scale >> 8).to(tl.int8))
        products, scale = products + first_group * scale_value(scale.to(tl.int8)), zero
    if KIND != "fp8":
        products *= 2.0 ** ((149 if KIND == "int4" or KIND == "int8" else 126) - INPUT_SHIFT)
    ZERO_POINT: tl.constexpr = 128 if KIND == "int8" else 8 if KIND == "int4" and not ZEROS else 0
    if ZEROS and KIND != "nvfp4":
        products -= (zero.to(tl.float32) + ZERO_POINT) * sums[None, :]
    elif ZERO_POINT != 0:
        products -= ZERO_POINT * sums[None, :]
    return products * scale_value(scale)
