#include "backend/gpu/core/cublas.h"

#include "base/error.h"

// Block scales came with version 12.9.
#if __has_include(<cublasLt.h>) && CUDART_VERSION >= 12090

#include <cublasLt.h>
#include <dlfcn.h>

#include <memory>
#include <string>

namespace hadal::gpu {
namespace {

constexpr size_t kWorkspaceBytes = size_t{32} << 20;

void* FindFunction(const char* name) {
  static const std::string kFile = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
  static void* const library = dlopen(kFile.c_str(), RTLD_NOW);
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  if (function == nullptr) Fail(ErrorCode::kUnavailable, "{} could not be loaded", kFile);
  return function;
}

#define HADAL_CUBLAS(name) reinterpret_cast<decltype(&(name))>(FindFunction(#name))

void Check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  Fail(ErrorCode::kUnavailable, "cuBLASLt: {}", HADAL_CUBLAS(cublasLtGetStatusString)(status));
}

template <typename Handle, typename Destroy, typename Create, typename... Args>
std::shared_ptr<Handle> Make(Destroy destroy, Create create, Args... args) {
  Handle* handle = nullptr;
  Check(create(&handle, args...));
  return {handle, destroy};
}

// cuBLAS is column-major, so it sees each tensor transposed.
auto LayoutOf(const Tensor& tensor, cudaDataType type) {
  return Make<cublasLtMatrixLayoutOpaque_t>(HADAL_CUBLAS(cublasLtMatrixLayoutDestroy),
                                            HADAL_CUBLAS(cublasLtMatrixLayoutCreate), type,
                                            tensor.cols, tensor.rows, tensor.stride);
}

auto DescribeProduct(const VendorGemmArgs& args) {
  auto product = Make<cublasLtMatmulDescOpaque_t>(HADAL_CUBLAS(cublasLtMatmulDescDestroy),
                                                  HADAL_CUBLAS(cublasLtMatmulDescCreate),
                                                  CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const auto set = [&]<typename T>(cublasLtMatmulDescAttributes_t attribute, T value) {
    Check(HADAL_CUBLAS(cublasLtMatmulDescSetAttribute)(
        product.get(), attribute, static_cast<const void*>(&value), sizeof(T)));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
  set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, args.weight_scales);
  set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, args.x_scales);
  return product;
}

}  // namespace

std::function<void()> PlanCublasGemm(Stream& stream, const VendorGemmArgs& args) {
  const auto context =
      Make<cublasLtContext>(HADAL_CUBLAS(cublasLtDestroy), HADAL_CUBLAS(cublasLtCreate));
  const auto product = DescribeProduct(args);
  const auto weight = LayoutOf(args.weight, CUDA_R_8F_E4M3);
  const auto x = LayoutOf(args.x, CUDA_R_8F_E4M3);
  const auto out = LayoutOf(args.out, CUDA_R_16BF);
  const auto limits = Make<cublasLtMatmulPreferenceOpaque_t>(
      HADAL_CUBLAS(cublasLtMatmulPreferenceDestroy), HADAL_CUBLAS(cublasLtMatmulPreferenceCreate));
  Check(HADAL_CUBLAS(cublasLtMatmulPreferenceSetAttribute)(
      limits.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &kWorkspaceBytes, sizeof(size_t)));
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  Check(HADAL_CUBLAS(cublasLtMatmulAlgoGetHeuristic)(context.get(), product.get(), weight.get(),
                                                     x.get(), out.get(), out.get(), limits.get(), 1,
                                                     &best, &found));
  if (found == 0) Fail(ErrorCode::kUnavailable, "cuBLASLt has no kernel for block scales here");
  return [=, &stream, multiply = HADAL_CUBLAS(cublasLtMatmul)] {
    constexpr float kOne = 1;
    constexpr float kZero = 0;
    Scratch scratch(stream);
    auto* workspace = scratch.Take<std::byte>(kWorkspaceBytes);
    if (stream.measuring()) return;
    Check(multiply(context.get(), product.get(), &kOne, args.weight.data, weight.get(), args.x.data,
                   x.get(), &kZero, args.out.data, out.get(), args.out.data, out.get(), &best.algo,
                   workspace, kWorkspaceBytes, stream.handle()));
  };
}

}  // namespace hadal::gpu

#else

namespace hadal::gpu {

std::function<void()> PlanCublasGemm(Stream& /*stream*/, const VendorGemmArgs& /*args*/) {
  Fail(ErrorCode::kUnavailable, "this build was made without the headers of cuBLASLt 12.9");
}

}  // namespace hadal::gpu

#endif
