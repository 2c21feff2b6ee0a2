// Control flow: runs a program's warps one at a time, from barrier to barrier.
#pragma once

#include "instructions.h"

// Runs a warp to its next barrier, or to its end. Lanes that part wait for each other at warp-wide instructions.
static void advance(Kernel *kernel, Warp *warp) {
    u32 waiting = 0;
    while (warp->live) {
        u32 on = warp->live & ~waiting, here = 0;
        if (!on) fail("lanes wait at different warp-wide instructions");
        int pc = INT32_MAX;
        EACH pc = warp->pc[l] < pc ? warp->pc[l] : pc;
        on = warp->live;
        EACH here |= (u32)(warp->pc[l] == pc) << l;
        for (;; pc++) {
            const Instr *i = kernel->code + pc;
            line = i->line;
            if (i->op >= BAR && here != warp->live) {
                waiting |= on = here;
                EACH warp->pc[l] = pc;
                break;
            }
            on = here;
            if (i->guard) EACH on ^= (u32)((warp->r[i->guard][l] & 1) == (u64)i->negated) << l;
            kernel->counts.instructions += !i->free;
            if (i->op == BRA || i->op == RET || i->op == BAR) {
                for (int l = 0; l < 32; l++)
                    if (here >> l & 1) warp->pc[l] = i->op == BRA && on >> l & 1 ? i->mode : pc + 1;
                if (i->op == RET) warp->live &= ~on;
                if (i->op == BAR) return;
                waiting = 0;
                break;
            }
            execute(i, warp->r, on, &kernel->counts);
        }
    }
}

static void run_program(Kernel *kernel, Warp *warps, u32 x, u32 y, u32 z, const u32 *grid) {
    int count = kernel->threads / 32, live = 1;
    memset(shared, 0xff, shared_size);
    for (int w = 0; w < count; w++) {
        memset(warps[w].pc, 0, sizeof warps[w].pc);
        warps[w].live = ~0u;
        for (int l = 0; l < 32; l++) {
            u64 special[] = {32 * w + l, x, y, z, grid[0], grid[1], grid[2], l};
            for (int k = TID; k <= LANE; k++) warps[w].r[k][l] = special[k];
        }
    }
    for (now.epoch = 0; live; now.epoch++)
        for (live = now.warp = 0; now.warp < count; now.warp++) {
            advance(kernel, warps + now.warp);
            live |= warps[now.warp].live != 0;
        }
}
