/* A stand-in for libnvidia-ml.so.1, with the calls that optiserve and Ray make.
 *
 * machine.py describes the cards in EMULATED_* variables, and a running engine writes what it
 * holds to a file for each of its GPUs (plugin/devices.py). A handle is the GPU's index plus one.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };

#define UUID "GPU-00000000-0000-0000-0000-%012ld"
#define IDLE_SHARE 0.1      /* of the power limit */
#define RECENT_SECONDS 0.05 /* a GPU counts as busy for this long after a step */

struct engine { int64_t pid, bytes; double busy, step_end; };
struct memory { uint64_t total, free, used; };
struct utilization { unsigned gpu, memory; };
struct process { unsigned pid; uint64_t bytes; unsigned gpu_instance, compute_instance; };

static const char *text(const char *name) { return getenv(name) ? getenv(name) : ""; }
static long number(const char *name) { return atol(text(name)); }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int is_alive(int64_t pid) {
    char path[64];
    long pages = 0;
    snprintf(path, sizeof path, "/proc/%ld/statm", (long)pid);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int found = fscanf(file, "%ld", &pages);
    fclose(file);
    return found == 1 && pages > 0; /* a zombie has no pages */
}

static struct engine engine_on(long handle) {
    struct engine engine = {0}, nobody = {0};
    char path[4096];
    snprintf(path, sizeof path, "%s/%ld", text("EMULATED_GPU_FOLDER"), handle - 1);
    FILE *file = fopen(path, "rb");
    if (!file) return nobody;
    size_t found = fread(&engine, sizeof engine, 1, file);
    fclose(file);
    return found && is_alive(engine.pid) ? engine : nobody;
}

static int is_busy(long handle) { return engine_on(handle).step_end > now() - RECENT_SECONDS; }

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = number("EMULATED_GPUS");
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    *handle = index + 1;
    return index < number("EMULATED_GPUS") ? OK : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
    snprintf(uuid, size, UUID, handle - 1);
    return OK;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, long *handle) {
    char uuid[64];
    for (*handle = 1; *handle <= number("EMULATED_GPUS"); ++*handle) {
        nvmlDeviceGetUUID(*handle, uuid, sizeof uuid);
        if (!strcmp(uuid, wanted)) return OK;
    }
    return NOT_FOUND;
}

int nvmlDeviceGetIndex(long handle, unsigned *index) {
    *index = handle - 1;
    return OK;
}

int nvmlDeviceGetName(long handle, char *name, unsigned size) {
    snprintf(name, size, "%s", text("EMULATED_GPU_NAME"));
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    return sscanf(text("EMULATED_GPU_CAPABILITY"), "%d.%d", major, minor) == 2 ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo(long handle, struct memory *memory) {
    memory->total = (uint64_t)number("EMULATED_GPU_MIB") << 20;
    memory->used = ((uint64_t)number("EMULATED_GPU_DRIVER_MIB") << 20) + engine_on(handle).bytes;
    memory->free = memory->total - memory->used;
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, struct process *list) {
    struct engine engine = engine_on(handle);
    unsigned room = *count;
    *count = engine.pid != 0;
    if (room < *count) return INSUFFICIENT_SIZE;
    if (*count) *list = (struct process){engine.pid, engine.bytes, -1, -1};
    return OK;
}

int nvmlDeviceGetNvLinkState(long handle, unsigned link, unsigned *active) {
    *active = 1;
    return link < number("EMULATED_GPU_NVLINKS") ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetUtilizationRates(long handle, struct utilization *rates) {
    rates->gpu = rates->memory = 100 * is_busy(handle);
    return OK;
}

int nvmlDeviceGetPowerManagementLimit(long handle, unsigned *milliwatts) {
    *milliwatts = 1000 * number("EMULATED_GPU_WATTS");
    return OK;
}

int nvmlDeviceGetPowerUsage(long handle, unsigned *milliwatts) {
    *milliwatts = 1000 * number("EMULATED_GPU_WATTS") * (is_busy(handle) ? 1 : IDLE_SHARE);
    return OK;
}

int nvmlDeviceGetTotalEnergyConsumption(long handle, uint64_t *millijoules) {
    double at_full_power = IDLE_SHARE * now() + (1 - IDLE_SHARE) * engine_on(handle).busy;
    *millijoules = 1000 * number("EMULATED_GPU_WATTS") * at_full_power;
    return OK;
}
