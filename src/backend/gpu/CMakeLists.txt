set(portable core rows gemm attention indexer sampling offload)

if(HADAL_WITH_CUDA)
  find_package(CUDAToolkit REQUIRED)
  # The static runtime opens the driver on first use, so the program starts without one.
  hadal_library(cuda
    PUBLIC hadal_checkpoint
    PRIVATE hadal_experts CUDA::cudart_static
    FOLDERS ${portable} nvidia gemm/sm90 attention/sm90 indexer/sm90)
  target_compile_options(hadal_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
endif()

if(HADAL_WITH_HIP)
  hadal_sources(sources ${portable} amd)
  hadal_hip_library(hadal_hip ${sources})
  target_link_libraries(hadal_hip PUBLIC hadal_checkpoint PRIVATE hadal_experts)
endif()

# A program gets CUDA if that is built, unless its property HADAL_PREFERS_HIP is set.
add_library(hadal_gpu INTERFACE)
if(HADAL_WITH_CUDA)
  target_link_libraries(hadal_gpu INTERFACE
    $<IF:$<BOOL:$<TARGET_PROPERTY:HADAL_PREFERS_HIP>>,hadal_hip,hadal_cuda>)
else()
  target_link_libraries(hadal_gpu INTERFACE hadal_hip)
endif()
