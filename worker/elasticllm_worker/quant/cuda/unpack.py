"""Turns stored codes into 16-bit weights in registers, two weights in each instruction.

A code is not converted. Its bits are moved into a 16-bit float, which then has the right value but
for a power of two, and the multiplication by the scale makes up for most of that. What is left is
the `shortfall`, by which a kernel multiplies its sums. Both Triton and Gluon kernels call this.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl

_BOTH_HALVES = tl.constexpr(0x10001)
_SIGNS = tl.constexpr(0x80008000 - 2**32)  # also a pair of negative zeros, which add nothing


@triton.constexpr_function
def shortfall(form, dtype):
    """The ratio of the true weights to those that `unpack` returns."""
    if form == "int4":
        return 1.0
    return 2.0**32 if dtype == tl.bfloat16 else 1.0 if form == "fp8" else 2.0**7


@triton.constexpr_function
def _gain(form, dtype):
    """A code's exponent has a smaller bias than the 16-bit type's, and this makes up for it."""
    biases = (127 if dtype == tl.bfloat16 else 15) - (7 if form == "fp8" else 1)
    return 2.0**biases / shortfall(form, dtype)


@triton.jit
def _fma(a, b, c, DTYPE: tl.constexpr):
    """Computes a * b + c, where each is a pair of 16-bit floats in a 32-bit word."""
    KIND: tl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
    return tl.inline_asm_elementwise(
        "fma.rn." + KIND + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1
    )


@triton.jit
def _twice(value, DTYPE: tl.constexpr):
    """Rounds a float32 into both halves of a word."""
    KIND: tl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
    return tl.inline_asm_elementwise(
        "cvt.rn." + KIND + ".f32 $0, $1, $1;", "=r,r", [value], tl.int32, True, 1
    )


@triton.constexpr_function
def _fp8_pair_code(dtype, source, selector):
    """Each byte goes to a half of its own, where it is extended with its sign, and is shifted."""
    shift, mask, kind = (4, 0x87F087F0, "bf16") if dtype == tl.bfloat16 else (7, 0xBF80BF80, "f16")
    return (
        f"{{.reg .b32 t, zeros; cvt.u32.{source} t, $1; prmt.b32 t, t, 0, {selector:#x}; "
        f"shl.b32 t, t, {shift}; and.b32 t, t, 0x{mask:X}; "
        f"mov.b32 zeros, 0x80008000; fma.rn.{kind}x2 $0, t, $2, zeros;}}"
    )


@triton.jit
def unpack_fp8(octets, scales, DTYPE: tl.constexpr):
    """Turns int8 [output, input] and float32 scales of [output, 1] into weights."""
    CODE: tl.constexpr = _fp8_pair_code(DTYPE, "u16", 0x9180)
    multipliers = (scales * _gain("fp8", DTYPE)).to(DTYPE)
    operands = [octets, multipliers]
    return tl.inline_asm_elementwise(CODE, "=r,h,r", operands, multipliers.dtype, True, 2)


@triton.jit
def unpack_fp8_words(words, scales, DTYPE: tl.constexpr):
    """Does the same for codes that come four to a word, and adds two dimensions for those four."""
    operands = [words, _twice(scales * _gain("fp8", DTYPE), DTYPE)]
    LOW: tl.constexpr = _fp8_pair_code(DTYPE, "u32", 0x9180)
    HIGH: tl.constexpr = _fp8_pair_code(DTYPE, "u32", 0xB3A2)
    low = tl.inline_asm_elementwise(LOW, "=r,r,r", operands, tl.int32, True, 1)
    high = tl.inline_asm_elementwise(HIGH, "=r,r,r", operands, tl.int32, True, 1)
    return _halves(tl.join(low, high), DTYPE)


@triton.jit
def _halves(pairs, DTYPE: tl.constexpr):
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def unpack_4_bits(words, scales, runs, FORM: tl.constexpr, DTYPE: tl.constexpr):
    """Turns words of [output, scale word, run of 32 inputs, 4] into [output, input].

    `scales` is [output, scale word, 1, 1], and `runs` counts along the third dimension.
    """
    if FORM == "int4":
        first = _twice((scales & ~15).to(tl.float32, bitcast=True), DTYPE)
    elif FORM == "mxfp4":
        first = _power_of_two((scales >> 8 * runs) & 255, DTYPE)
    else:
        first = _e4m3(scales >> 16 * runs, DTYPE)
    second = _e4m3(scales >> 16 * runs + 8, DTYPE) if FORM == "nvfp4" else first
    a = _pair(words, 0, first, scales, FORM, DTYPE)
    b = _pair(words, 1, first, scales, FORM, DTYPE)
    c = _pair(words, 2, second, scales, FORM, DTYPE)
    d = _pair(words, 3, second, scales, FORM, DTYPE)
    pairs = tl.permute(tl.join(tl.join(a, c), tl.join(b, d)), (0, 1, 2, 4, 5, 3))
    weights = _halves(pairs, DTYPE)
    return tl.reshape(weights, (words.shape[0], words.shape[1] * words.shape[2] * 32))


@triton.jit
def _power_of_two(exponent, DTYPE: tl.constexpr):
    if DTYPE.is_bf16():
        return (exponent + (126 - 32)) * (_BOTH_HALVES << 7)  # adds the exponent of the gain
    else:  # noqa: RET505
        return _twice((exponent << 23).to(tl.float32, bitcast=True) * _gain("fp4", DTYPE), DTYPE)


@triton.jit
def _e4m3(octet, DTYPE: tl.constexpr):
    scale = ((octet & 127) << 20).to(tl.float32, bitcast=True) * 2.0**120
    return _twice(scale * _gain("fp4", DTYPE), DTYPE)


@triton.jit
def _pair(words, INDEX: tl.constexpr, multiplier, scales, FORM: tl.constexpr, DTYPE: tl.constexpr):
    if FORM == "int4":
        # The lowest bits of 128 in bfloat16, and of 1,024 in float16, count in ones.
        BASE: tl.constexpr = (0x4300 if DTYPE.is_bf16() else 0x6400) * _BOTH_HALVES
        ONE: tl.constexpr = (0x3F80 if DTYPE.is_bf16() else 0x3C00) * _BOTH_HALVES
        raised = tl.inline_asm_elementwise(  # (a & b) | c, which compilers make two instructions of
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r",
            [words >> 4 * INDEX, 0x000F000F, BASE], tl.int32, True, 1,
        )  # fmt: skip
        bits = _fma(raised, ONE, (scales & 15) * _BOTH_HALVES + (BASE | _SIGNS), DTYPE)
    elif DTYPE.is_bf16():
        # One multiplication makes two copies of a code: one for its sign, and one for the rest.
        ODD: tl.constexpr = INDEX % 2 * 4
        codes = (words >> INDEX // 2 * 8) & (0x000F000F << ODD)
        bits = codes * (0x1040 >> ODD) & (_SIGNS | 0x01C001C0)
    else:
        codes = words >> 4 * INDEX
        bits = (codes << 12) & _SIGNS | (codes << 9) & 0x0E000E00
    return _fma(bits, multiplier, _SIGNS, DTYPE)
