// PTX's number formats and bit operations, on 64-bit registers.
#pragma once

#include "state.h"

static inline u64 extend(u64 x, int kind, int bits) {
    return kind == SIGNED ? (u64)((i64)(x << (64 - bits)) >> (64 - bits)) : x << (64 - bits) >> (64 - bits);
}

#define CAST(To, From, x) \
    ((union {             \
        From from;        \
        To to;            \
    }){x})                \
        .to

static inline double real(u64 x, int kind) {
    return kind == F32    ? CAST(float, u32, x)
           : kind == BF16 ? CAST(float, u32, x << 16)
           : kind == F16  ? (double)CAST(_Float16, uint16_t, x)
                          : CAST(double, u64, x);
}

static inline u64 rounded(double x, int kind) {
    if (kind == F64) return CAST(u64, double, x);
    if (kind == F16) return CAST(uint16_t, _Float16, x);
    u32 word = CAST(u32, float, x);
    return kind == F32 ? word : x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

static u64 convert(const Instr *i, u64 x) {  // mode: 0, or rounding to nearest, zero, down, up
    if (i->from_kind <= SIGNED) {
        x = extend(x, i->from_kind, i->from_bits);
        return i->kind <= SIGNED ? extend(x, i->kind, i->bits)
                                 : rounded(i->from_kind == SIGNED ? (double)(i64)x : x, i->kind);
    }
    double y = real(x, i->from_kind), top = ldexp(1, i->bits - (i->kind == SIGNED));
    y = i->mode == 1 ? rint(y) : i->mode == 2 ? trunc(y) : i->mode == 3 ? floor(y) : i->mode == 4 ? ceil(y) : y;
    if (i->kind > SIGNED) return rounded(y, i->kind);
    if (y >= top) return ~0ull >> (64 - i->bits + (i->kind == SIGNED));
    return y != y ? 0 : i->kind == SIGNED ? (u64)(i64)fmax(y, -top) : (u64)fmax(y, 0);
}

static u64 permute(u64 bytes, u64 picks) {
    u64 out = 0;
    for (int k = 0; k < 4; k++, picks >>= 4) {
        u64 byte = bytes >> 8 * (picks & 7) & 255;
        out |= (picks & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * k;
    }
    return out;
}

static u64 look_up(u64 a, u64 b, u64 c, u64 table) {
    u64 out = 0;
    for (int k = 0; k < 8; k++)
        if (table >> k & 1) out |= (k & 4 ? a : ~a) & (k & 2 ? b : ~b) & (k & 1 ? c : ~c);
    return out;
}

// The operations that atomics and reductions share.
static u64 combine(int op, int kind, int bits, u64 a, u64 b) {
    if (kind > SIGNED)
        return rounded(
            op == ADD ? real(a, kind) + real(b, kind) : (op == MAX ? fmax : fmin)(real(a, kind), real(b, kind)), kind);
    a = extend(a, kind, bits), b = extend(b, kind, bits);
    int less = kind == SIGNED ? (i64)a < (i64)b : a < b;
    return op == ADD             ? a + b
           : op == AND           ? a & b
           : op == OR            ? a | b
           : op == XOR           ? a ^ b
           : op == MOV           ? b
           : less == (op == MIN) ? a
                                 : b;
}
