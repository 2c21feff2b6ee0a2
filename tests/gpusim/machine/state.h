// The simulated machine's types, and the state of the current launch.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t u64;
typedef int64_t i64;
typedef uint32_t u32;

// ptx.py reads these two lists. The operations from BAR on need the whole warp.
enum Op {
    MOV, PACK, UNPACK, SELP, SETP, CVT, ADD, SUB, MUL, MULHI, MAD, FMA, DIV, REM, NEG, ABS, MIN, MAX, AND, OR, XOR,
    NOT, SHL, SHR, SHF, BFE, BFI, PRMT, LOP3, POPC, CLZ, EX2, LG2, RCP, SQRT, RSQRT, TANH, PARAM, LD, ST, ATOM, BRA,
    RET, NOP, BAR, SHFL, REDUX, VOTE, LDMATRIX, STMATRIX
};

enum Kind { UNSIGNED, SIGNED, F16, BF16, F32, F64 };

// ptx.py mirrors these three.
typedef struct {
    int op, kind, bits;
    int from_kind, from_bits;  // of a conversion's source
    int mode;                  // depends on the operation
    int guard, negated;        // the predicate register, or 0
    int free;                  // left out of the count of instructions
    int line;
    int n, d[8], s[8];  // a vector's length, destination registers, source registers
    int pad;
    i64 offset;
} Instr;

typedef struct {
    u64 launches, programs, instructions, loaded_sectors, stored_sectors;
} Counts;

typedef struct {
    Instr *code;
    u64 *initial;
    int *param_bytes;
    int registers, params, threads, pad;
    Counts counts;
} Kernel;

// Who touched a byte. Program 0 is nobody, and an epoch lasts from one barrier to the next.
typedef struct {
    u32 program;
    uint16_t warp, epoch;
} Visit;

// A tensor, with a visit for each of its bytes.
typedef struct {
    u64 start, size;
    Visit *wrote, *read;
} Region;

typedef struct {
    u64 (*r)[32];  // by register, then by lane
    int pc[32];
    u32 live;
} Warp;

enum { TID, CTA_X, CTA_Y, CTA_Z, GRID_X, GRID_Y, GRID_Z, LANE, SEVERAL = 0xffff };

int check_races = 1;
static Region known[4096], regions[128];
static int known_count, region_count, line;
static u64 arguments[256];
static unsigned char shared[232 << 10];
static u32 shared_size;
static Visit now;
static char message[256];
static jmp_buf failure;

static _Noreturn void fail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    int used = snprintf(message, sizeof message, "PTX line %d: ", line);
    vsnprintf(message + used, sizeof message - used, format, values);
    longjmp(failure, 1);
}

// Loops over the lanes l that are set in the mask `on`.
#define EACH                     \
    for (int l = 0; l < 32; l++) \
        if (on >> l & 1)
