// A stand-in for libcuda, which runs the kernels that ptx.py has decoded.

#include "warps.h"

void allow(u64 start, u64 size) { known[known_count++ % 4096] = (Region){start, size}; }

static void find_regions(const Kernel *kernel) {
    region_count = 0;
    for (int p = 0; p < kernel->params; p++) {
        Region found = {arguments[p]};
        for (int k = 0; k < known_count && k < 4096; k++)
            if (known[k].start == found.start && known[k].size > found.size) found.size = known[k].size;
        if (!found.size) continue;
        if (check_races)
            found.wrote = calloc(found.size, sizeof(Visit)), found.read = calloc(found.size, sizeof(Visit));
        regions[region_count++] = found;
    }
    known_count = 0;
}

int cuLaunchKernelEx(const u32 *config, Kernel *kernel, void **params, void **extra) {
    const u32 *grid = config;  // a CUlaunchConfig starts with the grid, the block, and the bytes of shared memory
    line = 0, shared_size = config[6];
    for (int p = 0; p < kernel->params; p++) arguments[p] = 0, memcpy(arguments + p, params[p], kernel->param_bytes[p]);
    find_regions(kernel);
    Warp warps[32];
    u64(*registers)[32] = malloc(sizeof *registers * kernel->registers * (kernel->threads / 32));
    for (int w = 0; w < kernel->threads / 32; w++) {
        warps[w].r = registers + w * kernel->registers;
        for (int k = 0; k < kernel->registers; k++)
            for (int l = 0; l < 32; l++) warps[w].r[k][l] = kernel->initial[k];
    }
    int failed = setjmp(failure);
    if (!failed) {
        if (config[3] != kernel->threads || grid[0] > INT32_MAX || grid[1] > 65535 || grid[2] > 65535)
            fail("invalid launch shape");
        u64 programs = (u64)grid[0] * grid[1] * grid[2];
        for (u64 k = 0; k < programs; k++) {
            u64 p = k * 2147483647 % programs;  // a GPU promises no order
            now.program = p + 1;
            run_program(kernel, warps, p % grid[0], p / grid[0] % grid[1], p / grid[0] / grid[1], grid);
        }
        kernel->counts.launches++, kernel->counts.programs += programs;
    }
    for (int k = 0; k < region_count; k++) free(regions[k].wrote), free(regions[k].read);
    free(registers);
    return failed ? 719 : 0;  // CUDA_ERROR_LAUNCH_FAILED
}

int cuGetErrorString(int code, const char **text) {
    *text = message;
    return 0;
}

int cuPointerGetAttribute(u64 *out, int attribute, u64 pointer) {
    *out = pointer;
    return 0;
}

int cuCtxGetCurrent(u64 *context) {
    *context = 1;
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = 227 << 10;  // the limit of shared memory
    return 0;
}
