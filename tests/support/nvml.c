/* A stand-in for libnvidia-ml.so.1. Each line of the file $NVML_GPUS is a GPU: UUID, memory in bytes, then pids.
   The UUID `lost`, a memory of 0 and the pid -1 make the respective query fail. Without the file, nvmlInit fails. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, VERSION_MISMATCH = 18 };
struct gpu { char uuid[96]; unsigned long long memory; int pids[16]; unsigned pid_count; };
struct process { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; };
static struct gpu gpus[16];
static unsigned gpu_count;

int nvmlInitWithFlags(unsigned flags) {
    char line[512], *word;
    FILE *file = fopen(getenv("NVML_GPUS"), "r");
    if (!file) return VERSION_MISMATCH;
    for (gpu_count = 0; fgets(line, sizeof line, file); gpu_count++) {
        struct gpu *gpu = &gpus[gpu_count];
        strcpy(gpu->uuid, strtok(line, " \n"));
        gpu->memory = strtoull(strtok(NULL, " \n"), NULL, 10);
        for (gpu->pid_count = 0; (word = strtok(NULL, " \n"));) gpu->pids[gpu->pid_count++] = atoi(word);
    }
    fclose(file);
    return SUCCESS;
}

int nvmlShutdown(void) { return SUCCESS; }

const char *nvmlErrorString(int code) { return "error of the stand-in"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **handle) {
    *handle = &gpus[index];
    return strcmp(gpus[index].uuid, "lost") ? SUCCESS : GPU_IS_LOST;
}

int nvmlDeviceGetUUID(struct gpu *gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, "%s", gpu->uuid);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(struct gpu *gpu, unsigned long long *total) {
    *total = gpu->memory;
    return gpu->memory ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct gpu *gpu, unsigned *count, struct process *processes) {
    unsigned capacity = *count;
    if (gpu->pid_count && gpu->pids[0] < 0) return NOT_SUPPORTED;
    *count = gpu->pid_count;
    if (capacity < gpu->pid_count) return INSUFFICIENT_SIZE;
    for (unsigned index = 0; index < gpu->pid_count; index++) processes[index].pid = gpu->pids[index];
    return SUCCESS;
}
