// The launch of the kernel in fused_conv.cuh. It runs on sm_90 alone.
#include <stdexcept>

#include "hopper.cuh"

#include "fused_conv.cuh"

namespace fastdiff::cuda {

static void check_status(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void launch_conv(const FusedConv& conv, int device, void* stream) {
  check_status(cudaSetDevice(device));
  dispatch_kernel(conv, [&](auto kernel, int shared_bytes) {
    check_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    cudaLaunchAttribute pdl{cudaLaunchAttributeProgrammaticStreamSerialization};
    pdl.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{dim3(conv.program_count), kThreads, size_t(shared_bytes), cudaStream_t(stream), &pdl, 1};
    check_status(cudaLaunchKernelEx(&config, kernel, conv));
  });
}

}  // namespace fastdiff::cuda
