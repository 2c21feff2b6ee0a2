// Loads and stores, checked for bounds, alignment and races.
#pragma once

#include "numbers.h"

static inline int unordered(Visit before) {
    return before.program && (before.program != now.program || (before.epoch == now.epoch && before.warp != now.warp));
}

static unsigned char *reach(int is_shared, u64 address, int size, const u64 *writes, int is_atomic) {
    if (address % size) fail("misaligned %d-byte access", size);
    if (is_shared) {
        if ((u32)address + (u64)size > shared_size) fail("shared memory out of bounds");
        return shared + (u32)address;
    }
    Region *region = regions;
    while (region < regions + region_count &&
           !(address >= region->start && address + size <= region->start + region->size))
        region++;
    if (region == regions + region_count) fail("%s outside every tensor of the launch", writes ? "write" : "read");
    if (region->wrote && !is_atomic)
        for (int k = 0; k < size; k++) {
            Visit *wrote = region->wrote + (address + k - region->start),
                  *read = region->read + (wrote - region->wrote);
            if (!writes) {
                if (unordered(*wrote)) fail("race: a read of what another warp wrote in this launch");
                if (!unordered(*read))
                    *read = now;
                else if (read->program != now.program)
                    read->program = ~0u;
                else
                    read->warp = SEVERAL;
            } else {
                int changes = ((unsigned char *)address)[k] != ((unsigned char *)writes)[k];
                if (changes && (unordered(*wrote) || unordered(*read)))
                    fail("race: a write to what another warp used in this launch");
                if (changes || !wrote->program) *wrote = now;
            }
        }
    return (unsigned char *)address;
}

static void transfer(const Instr *i, u64 (*r)[32], u32 on, Counts *counts) {
    int bytes = i->bits / 8, stores = i->op == ST, sectors = 0;
    u64 seen[32];
    EACH {
        u64 address = r[i->s[0]][l] + i->offset, data[4] = {0};
        for (int k = 0; stores && k < i->n; k++) memcpy((char *)data + k * bytes, &r[i->d[k]][l], bytes);
        unsigned char *memory = reach(i->mode, address, bytes * i->n, stores ? data : 0, 0);
        if (stores) memcpy(memory, data, bytes * i->n);
        for (int k = 0; !stores && k < i->n; k++) {
            memcpy(data, memory + k * bytes, bytes);
            r[i->d[k]][l] = extend(*data, i->kind, i->bits);
        }
        int at = sectors;
        while (at && seen[at - 1] != address / 32) at--;
        if (!at) seen[sectors++] = address / 32;
    }
    if (!i->mode) *(stores ? &counts->stored_sectors : &counts->loaded_sectors) += sectors;
}
