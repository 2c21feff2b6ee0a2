// What each instruction does to the active lanes of a warp.
#pragma once

#include "access.h"

static void move_matrices(const Instr *i, u64 (*r)[32]) {  // mode: transposed
    unsigned char *rows[32];
    for (int l = 0; l < 8 * i->n; l++) rows[l] = reach(1, r[i->s[0]][l] + i->offset, 16, 0, 0);
    for (int k = 0; k < i->n; k++)
        for (int l = 0; l < 32; l++)
            for (int half = 0; half < 2; half++) {
                int row = l / 4, column = l % 4 * 2 + half;
                unsigned char *cell = i->mode ? rows[8 * k + column] + 2 * row : rows[8 * k + row] + 2 * column;
                unsigned char *held = (unsigned char *)&r[i->d[k]][l] + 2 * half;
                i->op == LDMATRIX ? memcpy(held, cell, 2) : memcpy(cell, held, 2);
            }
}

// clang-format off
static void execute(const Instr *i, u64 (*r)[32], u32 on, Counts *counts) {
    const int kind = i->kind, bits = i->bits, mode = i->mode, is_real = kind > SIGNED, is_signed = kind == SIGNED;
    u64 *d = r[i->d[0]], *a = r[i->s[0]], *b = r[i->s[1]], *c = r[i->s[2]], *e = r[i->s[3]], old[32], all = 0;
#define A extend(a[l], kind, bits)
#define B extend(b[l], kind, bits)
#define X real(a[l], kind)
#define Y real(b[l], kind)
#define SET(value) EACH d[l] = (value); break
#define REAL(value) SET(rounded(value, kind))
#define EITHER(on_reals, on_integers) if (is_real) { REAL(on_reals); } SET(on_integers)
#define ONES(count) ((count) >= 64 ? ~0ull : (1ull << (count)) - 1)
    switch (i->op) {
    case MOV: SET(a[l]);
    case PACK:
        EACH {
            all = 0;
            for (int k = 0; k < i->n; k++) all |= extend(r[i->s[k]][l], UNSIGNED, bits / i->n) << k * bits / i->n;
            d[l] = all;
        }
        break;
    case UNPACK:
        EACH {
            all = a[l];
            for (int k = 0; k < i->n; k++) r[i->d[k]][l] = all >> k * bits / i->n;
        }
        break;
    case SELP: SET(c[l] & 1 ? a[l] : b[l]);
    case SETP:  // mode has a bit for each of less, equal, greater and unordered
        if (is_real) { SET(mode >> (X < Y ? 0 : X == Y ? 1 : X > Y ? 2 : 3) & 1); }
        SET(mode >> (A == B ? 1 : (is_signed ? (i64)A < (i64)B : A < B) ? 0 : 2) & 1);
    case CVT: SET(convert(i, a[l]));
    case ADD: EITHER(X + Y, a[l] + b[l]);
    case SUB: EITHER(X - Y, a[l] - b[l]);
    case MUL: EITHER(X * Y, A * B);
    case MULHI:
        SET(is_signed ? (u64)((__int128)(i64)A * (i64)B >> bits) : (u64)((unsigned __int128)A * B >> bits));
    case MAD: SET(A * B + c[l]);
    case FMA: REAL(kind == F32 ? fmaf(X, Y, real(c[l], kind)) : fma(X, Y, real(c[l], kind)));
    case DIV: EITHER(X / Y, !B ? ~0ull : is_signed ? (u64)((__int128)(i64)A / (i64)B) : A / B);
    case REM: SET(!B ? ~0ull : is_signed ? (u64)((__int128)(i64)A % (i64)B) : A % B);
    case NEG: EITHER(-X, -a[l]);
    case ABS: EITHER(fabs(X), (u64)llabs((i64)A));
    case MIN: case MAX:
        SET(mode && (X != X || Y != Y) ? rounded(NAN, kind) : combine(i->op, kind, bits, a[l], b[l]));
    case AND: SET(a[l] & b[l]);
    case OR: SET(a[l] | b[l]);
    case XOR: SET(a[l] ^ b[l]);
    case NOT: SET(~a[l]);
    case SHL: SET((u32)b[l] >= bits ? 0 : a[l] << (u32)b[l]);
    case SHR:
        SET(is_signed ? (u64)((i64)A >> ((u32)b[l] > 63 ? 63 : (u32)b[l])) : (u32)b[l] >= bits ? 0 : A >> (u32)b[l]);
    case SHF:
        SET(mode ? (b[l] << 32 | (u32)a[l]) << (c[l] & 31) >> 32 : (b[l] << 32 | (u32)a[l]) >> (c[l] & 31));
    case BFE:
        SET(c[l] & 255 ? extend(is_signed ? (u64)((i64)A >> (b[l] & 63)) : A >> (b[l] & 63), kind, c[l] & 255) : 0);
    case BFI:
        SET((b[l] & ~(ONES(e[l] & 255) << (c[l] & 63))) | (a[l] & ONES(e[l] & 255)) << (c[l] & 63));
    case PRMT: SET(permute(b[l] << 32 | (u32)a[l], c[l]));
    case LOP3: SET(look_up(a[l], b[l], c[l], e[l]));
    case POPC: SET(__builtin_popcountll(A));
    case CLZ: SET(A ? __builtin_clzll(A) - (64 - bits) : bits);
    case EX2: REAL(exp2(X));
    case LG2: REAL(log2(X));
    case RCP: REAL(1 / X);
    case SQRT: REAL(sqrt(X));
    case RSQRT: REAL(1 / sqrt(X));
    case TANH: REAL(tanh(X));
    case PARAM: SET(extend(arguments[mode] >> 8 * i->offset, kind, bits));
    case LD: case ST: transfer(i, r, on, counts); break;
    case ATOM:  // mode is the operation
        EACH {
            unsigned char *memory = reach(0, a[l] + i->offset, bits / 8, &all, 1);
            memcpy(&all, memory, bits / 8);
            u64 next = combine(mode, kind, bits, all, b[l]);
            memcpy(memory, &next, bits / 8);
            d[l] = all;
        }
        break;
    case SHFL:  // mode: up, down, butterfly, index
        memcpy(old, a, sizeof old);
        EACH {
            int by = b[l] & 31, segment = c[l] >> 8 & 31, edge = (l & segment) | (c[l] & 31 & ~segment);
            int from = mode == 0 ? l - by : mode == 1 ? l + by : mode == 2 ? l ^ by : (l & segment) | (by & ~segment);
            d[l] = old[(mode == 0 ? from >= edge : from <= edge) ? from : l];
        }
        break;
    case REDUX:  // mode is the operation; each lane names its group
        memcpy(old, a, sizeof old);
        EACH {
            all = old[l];
            for (int k = 0; k < 32; k++)
                if (k != l && (on & b[l]) >> k & 1) all = combine(mode, kind, bits, all, old[k]);
            d[l] = all;
        }
        break;
    case VOTE:  // mode: ballot, any, all
        EACH all |= (a[l] & 1) << l;
        SET(mode == 0 ? all : mode == 1 ? all != 0 : all == on);
    case LDMATRIX: case STMATRIX: move_matrices(i, r); break;
    }
}
// clang-format on
