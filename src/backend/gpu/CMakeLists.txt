find_package(CUDAToolkit REQUIRED)

# The static runtime opens the driver on first use, so the program starts without one.
hadal_library(gpu
  PUBLIC hadal_checkpoint
  PRIVATE hadal_experts CUDA::cudart_static
  FOLDERS core rows gemm attention indexer sampling offload gemm/sm90 attention/sm90 indexer/sm90)
target_compile_options(hadal_gpu PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
