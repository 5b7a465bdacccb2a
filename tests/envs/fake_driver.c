/* Stands in for libEGL, libOpenGL and libOSMesa on a machine with two GPUs of one kind.
 *
 * EGL's devices 0 and 1 are CUDA's 1 and 0, and device 2 is software. FAULTS has a letter for each
 * of them and a fourth for OSMesa: it [f]ails to start, [c]rashes, [h]angs or draws [b]lack. */

#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SOFTWARE = 2, OSMESA = 3 };
static int numbers[] = {0, 1, SOFTWARE, OSMESA}, current;

static char fault(void) { return getenv("FAULTS") ? getenv("FAULTS")[current] : '.'; }
static int succeed(void) { return 1; }
static void *same(void *handle) { return handle; }
static void *display(int platform, int *device) { return platform == 0x313F ? device : NULL; }
static const char *name(void) { return current < SOFTWARE ? "GPU" : "software"; }
static void read_pixels(int x, int y, int width, int height, int format, int type, char *pixel) {
    if (fault() != 'b') memcpy(pixel, "\xff\x00\xff\xff", 4);
}

static int start(int *device) {
    current = *device;
    if (fault() == 'c') raise(SIGKILL);
    if (fault() == 'h') pause();
    return fault() != 'f';
}
static void *start_osmesa(void) { return start(&numbers[OSMESA]) ? numbers : NULL; }

static int devices(int room, int **found, int *count) {
    for (*count = 0; *count <= SOFTWARE; ++*count) found[*count] = &numbers[*count];
    return 1;
}
static const char *extensions(int *device) {
    return *device == SOFTWARE ? "EGL_MESA_device_software"
                               : "EGL_NV_device_cuda EGL_EXT_device_persistent_id";
}
static int cuda_number(int *device, int attribute, intptr_t *number) {
    *number = 1 - *device;
    return attribute == 0x323A && !getenv("CUDA_VISIBLE_DEVICES");
}
static int uuid(int *device, int attribute, int room, char *bytes, int *size) {
    memset(bytes, 0xa0 + *device, *size = room);
    return attribute == 0x335C;
}
static int configs(void *display, int *wanted, void **found, int room, int *count) {
    return *count = 1;
}

static const struct { const char *name; void *address; } functions[] = {
    {"eglQueryDevicesEXT", devices},          {"eglQueryDeviceStringEXT", extensions},
    {"eglQueryDeviceAttribEXT", cuda_number}, {"eglQueryDeviceBinaryEXT", uuid},
    {"eglGetPlatformDisplayEXT", display},    {"eglInitialize", start},
    {"eglChooseConfig", configs},             {"eglCreateContext", same},
    {"OSMesaCreateContextExt", start_osmesa}, {"glReadPixels", read_pixels},
    {"glGetString", name},
};

void *eglGetProcAddress(const char *wanted) {
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
        if (!strcmp(wanted, functions[i].name)) return functions[i].address;
    return succeed;
}
void *OSMesaGetProcAddress(const char *wanted) { return eglGetProcAddress(wanted); }
