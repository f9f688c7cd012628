// Stands in for the CUDA runtime under the host code that the CuTe DSL compiles. It runs nothing, and hands
// each launch to record.py.
#include <cstdio>
#include <cstdlib>
#include <cstring>

extern "C" {

int multiprocessors, shared_per_block;
int (*on_launch)(const void* config, const char* kernel, void** arguments);

int _cudaLaunchKernelEx(const void* config, const char* kernel, void** arguments) {
  return on_launch(config, kernel, arguments);
}

int _cudaLibraryLoadData(const void** library, const void* image) { return *library = image, 0; }
int _cudaLibraryGetKernel(char** kernel, void*, const char* name) { return *kernel = strdup(name), 0; }
int _cuKernelGetAttribute(int* static_shared) { return *static_shared = 0; }
int _cudaGetDevice(int* device) { return *device = 0; }
int _cudaSetDevice() { return 0; }
int _cudaFuncSetAttribute() { return 0; }
int _cudaKernelSetAttributeForDevice() { return 0; }

int _cudaDeviceGetAttribute(int* value, int attribute) {
  constexpr int MULTIPROCESSORS = 16, SHARED_PER_MULTIPROCESSOR = 81, SHARED_PER_BLOCK = 97;
  switch (attribute) {
    case MULTIPROCESSORS: return *value = multiprocessors, 0;
    case SHARED_PER_MULTIPROCESSOR: return *value = shared_per_block + 1024, 0;
    case SHARED_PER_BLOCK: return *value = shared_per_block, 0;
  }
  fprintf(stderr, "The stand-in runtime has no device attribute %d.\n", attribute);
  abort();
}

int cuda_dialect_init_library_once(void** library, int (*load)(void**), int (*load_to_device)(void**, int)) {
  return *library ? 0 : load(library) || load_to_device(library, 0);
}
void cuda_dialect_unload_library_once() {}
void CuteDSLRT_TVMFFISetRaisedCudaError() { abort(); }
}
