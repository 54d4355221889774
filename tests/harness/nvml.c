/* A stand-in for libnvidia-ml.so.1, which the real nvidia-ml-py loads. Its GPUs are directories: see nvml.py. */

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { MOST_PROCESSES = 64, FIRST_HOST_PID = 5000000 };

typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Utilization;

static int opened;

/* A handle is the GPU's index plus one. */
static char *path_of(long handle, const char *name) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%ld/%s", getenv("SIMULATED_GPUS"), handle - 1, name);
    return path;
}

static int read_line(long handle, const char *name, char *line, int size) {
    FILE *file = fopen(path_of(handle, name), "r");
    int is_read = file && fgets(line, size, file);
    if (file) fclose(file);
    return is_read;
}

static long long number_in(long handle, const char *name) {
    char line[32];
    return read_line(handle, name, line, sizeof line) ? atoll(line) : -1;
}

static unsigned list_processes(long handle, Process *found) {
    unsigned count = 0;
    DIR *directory = opendir(path_of(handle, ""));
    for (struct dirent *entry; count < MOST_PROCESSES && (entry = readdir(directory));) {
        unsigned pid = atoi(entry->d_name);
        long long mib = pid ? number_in(handle, entry->d_name) : -1;
        if (mib >= 0 && (pid >= FIRST_HOST_PID || getsid(pid) >= 0)) found[count++] = (Process){pid, mib << 20, -1, -1};
    }
    closedir(directory);
    return count;
}

static void note(const char *event) {
    FILE *file = fopen(path_of(1, "calls"), "a");
    fprintf(file, "%s\n", event);
    fclose(file);
}

int nvmlInitWithFlags(unsigned flags) { opened++; note("open"); return SUCCESS; }
int nvmlShutdown(void) { opened--; note("close"); return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; !access(path_of(*count + 1, "model"), F_OK);) ++*count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    if (!opened) return UNINITIALIZED;
    note("read");
    *handle = index + 1;
    return access(path_of(*handle, "model"), F_OK) ? INVALID_ARGUMENT : SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    unsigned index;
    if (sscanf(uuid, "GPU-%u", &index) != 1 && sscanf(uuid, "MIG-%u", &index) != 1) return NOT_FOUND;
    return nvmlDeviceGetHandleByIndex_v2(index, handle) ? NOT_FOUND : SUCCESS;
}

int nvmlDeviceGetName(long handle, char *name, unsigned size) {
    return read_line(handle, "model", name, size) ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetMemoryInfo(long handle, Memory *memory) {
    Process found[MOST_PROCESSES];
    memory->total = number_in(handle, "memory") << 20;
    memory->used = number_in(handle, "drawing") << 20;
    for (unsigned count = list_processes(handle, found); count--;) memory->used += found[count].used;
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(long handle, Utilization *rates) {
    long long percent = number_in(handle, "busy");
    *rates = (Utilization){percent, 0};
    return percent < 0 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, Process *processes) {
    Process found[MOST_PROCESSES];
    unsigned room = *count;
    if ((*count = list_processes(handle, found)) > room) return INSUFFICIENT_SIZE;
    if (*count) memcpy(processes, found, *count * sizeof *found);
    return SUCCESS;
}
