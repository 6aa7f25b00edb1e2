/* A stand-in for NVIDIA's driver library, libcuda.so.1. It is compiled against NVIDIA's own cuda.h.
 *
 * It holds each call to the rules of the driver API, records it, and can make it fail. Queued work runs as
 * late as those rules allow, so a missing wait gives wrong numbers. A kernel is run by a hook, or not at all.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <elf.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GPUS = 2, MOST_ARGUMENTS = 4095, MOST_RECORDED = 1 << 16 };
typedef enum { CONTEXT, STREAM, MODULE, GRAPH, EXECUTABLE, EVENT, DEVICE_MEMORY, HOST_MEMORY } Kind;

typedef struct Object Object;
typedef struct Work { /* a copy, a kernel, an event or a whole graph */
    Object *stream, *subject;
    char *target, *source;
    size_t bytes;
    unsigned blocks, threads;
    long long *arguments;
    struct Work *next;
} Work;

struct Object {
    Kind kind;
    int gpu;
    Object *next;
    char *start; /* of memory; or a module's kernel's name */
    size_t bytes;
    int argument_count, is_non_blocking, is_stale, is_recorded;
    double time;
    Work *nodes, *last;
};

/* What the tests set and read */
int capability = 90, multiprocessors = 132, another_thread_captures, retained[GPUS];
size_t capacity = 80ULL << 30;
int (*run_kernel)(const char *name, unsigned blocks, unsigned threads, long long *arguments, int count);
const char *recorded[MOST_RECORDED];
int recorded_count, failing_status, failing_after;
char failing_call[64], violation[256];

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Object *objects, contexts[GPUS] = {{CONTEXT, 0}, {CONTEXT, 1}};
static Object legacy_streams[GPUS] = {{STREAM, 0}, {STREAM, 1}};
static Work *queue;
static size_t used[GPUS];
static double now; /* in ms: a block takes 1 µs */
static enum { UNINITIALIZED, READY, FORKED } process;
static __thread Object *stack[64];
static __thread int depth;
static __thread CUstreamCaptureMode capture_mode;

static CUresult broken(const char *call, const char *rule, CUresult status) {
    if (!*violation) snprintf(violation, sizeof violation, "%s: %s", call, rule);
    return status;
}

static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }

static CUresult begin(const char *call) {
    if (recorded_count < MOST_RECORDED) recorded[recorded_count++] = call;
    if (failing_status && !strcmp(call, failing_call) && failing_after-- <= 0) {
        CUresult status = failing_status;
        failing_status = 0;
        return status;
    }
    return CUDA_SUCCESS;
}

#define REQUIRE(condition, status) \
    if (!(condition)) return broken(__func__, #condition, CUDA_ERROR_##status)
#define BEGIN_UNINITIALIZED \
    int locked __attribute__((cleanup(unlock))) = pthread_mutex_lock(&mutex); \
    CUresult injected = begin(__func__); \
    if (injected) return injected
#define BEGIN \
    BEGIN_UNINITIALIZED; \
    REQUIRE(process == READY, NOT_INITIALIZED)
#define IN_CONTEXT \
    BEGIN; \
    REQUIRE(depth > 0, INVALID_CONTEXT); \
    const int gpu __attribute__((unused)) = stack[depth - 1]->gpu
#define UNSAFE_DURING_CAPTURE \
    REQUIRE(!another_thread_captures || capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL, STREAM_CAPTURE_UNSUPPORTED)
#define TAKE(name, handle, kind) \
    Object *name = find(handle, kind, gpu); \
    REQUIRE(name, INVALID_HANDLE)

/* Objects */

static void *make(Kind kind, int gpu) {
    Object *object = calloc(1, sizeof *object);
    *object = (Object){kind, gpu, objects};
    return objects = object;
}

static Object *find(const void *handle, Kind kind, int gpu) {
    if (kind == STREAM && (!handle || handle == CU_STREAM_LEGACY)) return &legacy_streams[gpu];
    Object *object = (Object *)handle; /* none is ever freed, so a stale handle can be told */
    return object && object->kind == kind && object->gpu == gpu ? object : NULL;
}

static Object *memory_at(const void *address) {
    for (Object *x = objects; x; x = x->next)
        if (x->kind >= DEVICE_MEMORY && (size_t)((const char *)address - x->start) < x->bytes) return x;
    return NULL;
}

static int uses(const Work *work, const Object *object) {
    if (work->subject == object) return 1;
    for (int i = 0; work->arguments && object->kind >= DEVICE_MEMORY && i < work->subject->argument_count; i++)
        if ((size_t)((char *)work->arguments[i] - object->start) < object->bytes) return 1;
    return 0;
}

static void destroy(Object *object) {
    for (Object **link = &objects; *link;) {
        for (Work *node = (*link)->nodes; node; node = node->next) (*link)->is_stale |= uses(node, object);
        if (*link == object) *link = object->next;
        else link = &(*link)->next;
    }
    object->gpu = -1;
}

int live(Kind kind) {
    int count = 0;
    for (Object *x = objects; x; x = x->next) count += x->kind == kind;
    return count;
}

size_t room_at(const char *address) {
    Object *memory = memory_at(address);
    return memory && memory->kind == DEVICE_MEMORY ? memory->start + memory->bytes - address : 0;
}

/* Stream order */

static CUresult perform(const Work *work) {
    Object *subject = work->subject;
    if (!subject) {
        memmove(work->target, work->source, work->bytes);
    } else if (subject->kind == EVENT) {
        subject->time = now, subject->is_recorded = 1;
    } else if (subject->kind == MODULE) {
        now += work->blocks / 1000.0;
        if (run_kernel && run_kernel(subject->start, work->blocks, work->threads, work->arguments, subject->argument_count))
            return CUDA_ERROR_ILLEGAL_ADDRESS;
    } else if (run_kernel || subject->nodes->subject->kind == EVENT) { /* or a launch takes no time */
        for (Work *node = subject->nodes; node; node = node->next)
            if (perform(node)) return CUDA_ERROR_ILLEGAL_ADDRESS;
    }
    return CUDA_SUCCESS;
}

static int are_ordered(const Object *a, const Object *b) {
    const Object *legacy = &legacy_streams[a->gpu & 1];
    return a == b || (a->gpu == b->gpu && (a == legacy || b == legacy) && !a->is_non_blocking && !b->is_non_blocking);
}

/* Runs the work ahead of `stop` that something on `stream` would wait for; with no stream, all work. */
static CUresult drain(const Object *stream, const Work *stop, int is_only_its_own) {
    CUresult status = CUDA_SUCCESS;
    for (Work *work = queue; work != stop;) {
        if (stream && (is_only_its_own ? work->stream != stream : !are_ordered(work->stream, stream))) {
            work = work->next;
            continue;
        }
        if (drain(work->stream, work, 0) | perform(work)) status = CUDA_ERROR_ILLEGAL_ADDRESS;
        Work **link = &queue;
        while (*link != work) link = &(*link)->next;
        *link = work->next;
        free(work->arguments), free(work);
        work = queue;
    }
    return status;
}

static CUresult enqueue(Work work) {
    Work **link = &queue;
    while (*link) link = &(*link)->next;
    *(*link = malloc(sizeof work)) = work;
    return CUDA_SUCCESS;
}

int queued(void) { return queue != NULL; }

/* Devices and contexts */

static void note_fork(void) { process = FORKED; }

CUresult cuInit(unsigned flags) {
    BEGIN_UNINITIALIZED;
    if (process == UNINITIALIZED) process = READY, pthread_atfork(NULL, NULL, note_fork);
    return process == READY ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "an error of the stand-in", CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char **text) { return *text = "CUDA_ERROR", CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { BEGIN; return *count = GPUS, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int length, CUdevice device) { BEGIN; return snprintf(name, length, "Stand-in"), CUDA_SUCCESS; }
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { BEGIN; return memset(uuid, device + 1, sizeof *uuid), CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    BEGIN;
    REQUIRE(0 <= ordinal && ordinal < GPUS, INVALID_DEVICE);
    return *device = ordinal, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    BEGIN;
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? capability / 10
             : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? capability % 10
             : attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT     ? multiprocessors
                                                                         : 0;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    BEGIN;
    retained[device]++;
    return *context = (CUcontext)&contexts[device], CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { BEGIN; return retained[device]--, CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context) {
    BEGIN;
    REQUIRE(context && retained[((Object *)context)->gpu] && depth < 64, INVALID_CONTEXT);
    return stack[depth++] = (Object *)context, CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    IN_CONTEXT;
    depth--;
    if (context) *context = (CUcontext)stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    BEGIN;
    depth -= depth > 0;
    if (context) stack[depth++] = (Object *)context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) { BEGIN; return *context = depth ? (CUcontext)stack[depth - 1] : NULL, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { IN_CONTEXT; return *device = gpu, CUDA_SUCCESS; }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    BEGIN;
    CUstreamCaptureMode old = capture_mode;
    return capture_mode = *mode, *mode = old, CUDA_SUCCESS;
}

/* Memory */

static void *allocate(Kind kind, int gpu, size_t bytes) {
    Object *memory = make(kind, gpu);
    memory->start = aligned_alloc(256, (bytes + 255) / 256 * 256), memory->bytes = bytes;
    if (run_kernel) memset(memory->start, 0xFF, bytes); /* NaN wherever nothing is written */
    return memory->start;
}

static CUresult release(void *address, Kind kind) {
    Object *memory = memory_at(address);
    UNSAFE_DURING_CAPTURE;
    REQUIRE(memory && memory->start == address && memory->kind == kind, INVALID_VALUE);
    drain(NULL, NULL, 0);
    if (kind == DEVICE_MEMORY) used[memory->gpu] -= memory->bytes;
    return destroy(memory), free(address), CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    IN_CONTEXT;
    UNSAFE_DURING_CAPTURE;
    REQUIRE(bytes > 0, INVALID_VALUE);
    if (used[gpu] + bytes > capacity) return CUDA_ERROR_OUT_OF_MEMORY;
    return used[gpu] += bytes, *address = (CUdeviceptr)allocate(DEVICE_MEMORY, gpu, bytes), CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags) {
    IN_CONTEXT;
    UNSAFE_DURING_CAPTURE;
    REQUIRE(bytes > 0, INVALID_VALUE);
    return *address = allocate(HOST_MEMORY, gpu, bytes), CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) { IN_CONTEXT; return release((void *)address, DEVICE_MEMORY); }
CUresult cuMemFreeHost(void *address) { IN_CONTEXT; return release(address, HOST_MEMORY); }

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    IN_CONTEXT;
    return *available = capacity > used[gpu] ? capacity - used[gpu] : 0, *total = capacity, CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr address) {
    BEGIN;
    Object *memory = memory_at((void *)address);
    for (unsigned i = 0; i < count; i++) {
        int *value = values[i];
        switch (attributes[i]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            *value = !memory ? 0 : memory->kind == DEVICE_MEMORY ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
            break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *value = memory ? memory->gpu : CU_DEVICE_INVALID; break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(char *)value = 0; break;
        default: REQUIRE(!"an attribute that the stand-in knows", INVALID_VALUE);
        }
    }
    return CUDA_SUCCESS;
}

static int fits(const Object *memory, CUdeviceptr address, size_t bytes, int gpu) {
    return !memory || (memory->gpu == gpu && (char *)address + bytes <= memory->start + memory->bytes);
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream handle) {
    IN_CONTEXT;
    TAKE(stream, handle, STREAM);
    Object *to = memory_at((void *)target), *from = memory_at((void *)source);
    REQUIRE((to && to->kind == DEVICE_MEMORY) || (from && from->kind == DEVICE_MEMORY), INVALID_VALUE);
    REQUIRE(fits(to, target, bytes, gpu) && fits(from, source, bytes, gpu), INVALID_VALUE);
    return enqueue((Work){stream, NULL, (char *)target, (char *)source, bytes});
}

/* Streams and events */

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    IN_CONTEXT;
    Object *stream = make(STREAM, gpu);
    return stream->is_non_blocking = flags & CU_STREAM_NON_BLOCKING, *handle = (CUstream)stream, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
    IN_CONTEXT;
    UNSAFE_DURING_CAPTURE;
    TAKE(stream, handle, STREAM);
    return drain(stream, NULL, stream != &legacy_streams[gpu]);
}

CUresult cuStreamDestroy(CUstream handle) { IN_CONTEXT; TAKE(stream, handle, STREAM); return drain(stream, NULL, 1), destroy(stream), CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent *event, unsigned flags) { IN_CONTEXT; return *event = make(EVENT, gpu), CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent handle) { IN_CONTEXT; TAKE(event, handle, EVENT); return destroy(event), CUDA_SUCCESS; }

CUresult cuEventElapsedTime(float *milliseconds, CUevent first, CUevent second) {
    IN_CONTEXT;
    TAKE(start, first, EVENT);
    TAKE(end, second, EVENT);
    REQUIRE(start->is_recorded && end->is_recorded && !queue, NOT_READY);
    return *milliseconds = end->time - start->time, CUDA_SUCCESS;
}

/* Kernels */

/* Reads a cubin's one kernel: its name, and the size of its parameters from the attribute 0x19. */
static void read_cubin(const char *image, Object *module) {
    const Elf64_Ehdr *header = (const void *)image;
    const Elf64_Shdr *sections = (const void *)(image + header->e_shoff);
    for (const Elf64_Shdr *x = sections; x < sections + header->e_shnum; x++) {
        const char *name = image + sections[header->e_shstrndx].sh_offset + x->sh_name;
        if (strncmp(name, ".nv.info.", 9)) continue;
        const unsigned short *entry = (const void *)(image + x->sh_offset), *end = entry + x->sh_size / 2;
        for (; entry < end; entry += 2 + ((entry[0] & 0xFF) == 4 ? entry[1] / 2 : 0))
            if (entry[0] >> 8 == 0x19) module->start = strdup(name + 9), module->argument_count = entry[1] / 8;
    }
}

static void read_ptx(const char *image, Object *module) {
    const char *entry = strstr(image, ".entry "), *open = entry ? strchr(entry, '(') : NULL;
    if (!open) return;
    module->start = strndup(entry + 7, open - entry - 7);
    for (const char *x = open; (x = strstr(x + 1, ".param")) && x < strchr(open, ')');) module->argument_count++;
}

CUresult cuModuleLoadData(CUmodule *handle, const void *image) {
    IN_CONTEXT;
    UNSAFE_DURING_CAPTURE;
    Object *module = make(MODULE, gpu);
    (strncmp(image, ELFMAG, SELFMAG) ? read_ptx : read_cubin)(image, module);
    REQUIRE(module->start && module->argument_count <= MOST_ARGUMENTS, INVALID_IMAGE);
    return *handle = (CUmodule)module, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name) {
    IN_CONTEXT;
    TAKE(module, handle, MODULE);
    REQUIRE(!strcmp(module->start, name), NOT_FOUND);
    return *function = (CUfunction)module, CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule handle) {
    IN_CONTEXT;
    TAKE(module, handle, MODULE);
    for (Work *work = queue; work; work = work->next) REQUIRE(!uses(work, module), ILLEGAL_STATE);
    return destroy(module), CUDA_SUCCESS;
}

static CUresult kernel_work(const CUDA_KERNEL_NODE_PARAMS *call, int gpu, Work *work) {
    TAKE(module, call->func, MODULE);
    REQUIRE(0 < call->gridDimX && call->gridDimX < 1u << 31 && call->gridDimY == 1 && call->gridDimZ == 1, INVALID_VALUE);
    REQUIRE(0 < call->blockDimX && call->blockDimX <= 1024 && call->blockDimY == 1 && call->blockDimZ == 1, INVALID_VALUE);
    REQUIRE(call->kernelParams && !call->extra && !call->sharedMemBytes, INVALID_VALUE);
    *work = (Work){.subject = module, .blocks = call->gridDimX, .threads = call->blockDimX};
    work->arguments = calloc(module->argument_count + 1, 8);
    for (int i = 0; i < module->argument_count; i++) {
        Object *memory = memory_at((void *)(work->arguments[i] = *(long long *)call->kernelParams[i]));
        REQUIRE(!memory || memory->gpu == gpu, ILLEGAL_ADDRESS);
    }
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream handle, void **arguments, void **extra) {
    IN_CONTEXT;
    TAKE(stream, handle, STREAM);
    Work work;
    CUresult status = kernel_work(&(CUDA_KERNEL_NODE_PARAMS){function, gx, gy, gz, bx, by, bz, shared, arguments, extra}, gpu, &work);
    return work.stream = stream, status ? status : enqueue(work);
}

/* Graphs. The stand-in takes only chains: any other would leave the order of its kernels open. */

static CUresult add_node(CUgraphNode *handle, Object *graph, const CUgraphNode *before, size_t count, Work work) {
    REQUIRE(graph->last ? count == 1 && before[0] == (CUgraphNode)graph->last : count == 0, INVALID_VALUE);
    Work *node = malloc(sizeof work);
    *node = work;
    graph->last = *(graph->last ? &graph->last->next : &graph->nodes) = node;
    return *handle = (CUgraphNode)node, CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph handle, const CUgraphNode *before, size_t count, const CUDA_KERNEL_NODE_PARAMS *call) {
    IN_CONTEXT;
    TAKE(graph, handle, GRAPH);
    Work work;
    CUresult status = kernel_work(call, gpu, &work);
    return status ? status : add_node(node, graph, before, count, work);
}

CUresult cuGraphAddEventRecordNode(CUgraphNode *node, CUgraph handle, const CUgraphNode *before, size_t count, CUevent event_handle) {
    IN_CONTEXT;
    TAKE(graph, handle, GRAPH);
    TAKE(event, event_handle, EVENT);
    return add_node(node, graph, before, count, (Work){.subject = event});
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph handle, unsigned long long flags) {
    IN_CONTEXT;
    TAKE(graph, handle, GRAPH);
    REQUIRE(graph->nodes && !graph->is_stale, INVALID_VALUE);
    Object *made = make(EXECUTABLE, gpu);
    return made->nodes = graph->nodes, *executable = (CUgraphExec)made, CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
    IN_CONTEXT;
    TAKE(stream, handle, STREAM);
    TAKE(graph, executable, EXECUTABLE);
    REQUIRE(!graph->is_stale, ILLEGAL_ADDRESS); /* memory, a module or an event in it is gone */
    return enqueue((Work){stream, graph});
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) { IN_CONTEXT; return *graph = make(GRAPH, gpu), CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph handle) { IN_CONTEXT; TAKE(graph, handle, GRAPH); return destroy(graph), CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec handle) { IN_CONTEXT; TAKE(graph, handle, EXECUTABLE); return destroy(graph), CUDA_SUCCESS; }

/* Among these are stream capture and the wait for a whole GPU, which disturb other threads. */
static CUresult unknown(void) { return broken("a call", "the stand-in does not have it", CUDA_ERROR_NOT_SUPPORTED); }

/* The bindings ask for each function by its name without a version. */
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *found) {
#define ENTRY(x) {#x, x}
    static const struct { const char *name; void *function; } table[] = {
        ENTRY(cuInit), ENTRY(cuGetErrorString), ENTRY(cuDriverGetVersion), ENTRY(cuDeviceGetCount), ENTRY(cuDeviceGet),
        ENTRY(cuDeviceGetName), ENTRY(cuDeviceGetUuid), ENTRY(cuDeviceGetAttribute), ENTRY(cuDevicePrimaryCtxRetain),
        ENTRY(cuDevicePrimaryCtxRelease), ENTRY(cuCtxPushCurrent), ENTRY(cuCtxPopCurrent), ENTRY(cuCtxSetCurrent),
        ENTRY(cuCtxGetCurrent), ENTRY(cuCtxGetDevice), ENTRY(cuThreadExchangeStreamCaptureMode), ENTRY(cuMemAlloc),
        ENTRY(cuMemHostAlloc), ENTRY(cuMemFree), ENTRY(cuMemFreeHost), ENTRY(cuMemGetInfo), ENTRY(cuPointerGetAttributes),
        ENTRY(cuMemcpyAsync), ENTRY(cuStreamCreate), ENTRY(cuStreamSynchronize), ENTRY(cuStreamDestroy),
        ENTRY(cuEventCreate), ENTRY(cuEventDestroy), ENTRY(cuEventElapsedTime), ENTRY(cuModuleLoadData),
        ENTRY(cuModuleGetFunction), ENTRY(cuModuleUnload), ENTRY(cuLaunchKernel), ENTRY(cuGraphAddKernelNode),
        ENTRY(cuGraphAddEventRecordNode), ENTRY(cuGraphInstantiateWithFlags), ENTRY(cuGraphLaunch), ENTRY(cuGraphCreate),
        ENTRY(cuGraphDestroy), ENTRY(cuGraphExecDestroy), ENTRY(cuGetProcAddress), ENTRY(cuGetErrorName),
    };
    *function = unknown;
    for (size_t i = 0; i < sizeof table / sizeof *table; i++)
        if (!strcmp(name, table[i].name)) *function = table[i].function;
    if (found) *found = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}
