find_package(hwy REQUIRED)

hadal_library(backend PUBLIC hadal_checkpoint hadal_experts PRIVATE hwy::hwy
  FOLDERS host reference cpu EXCEPT packed_layout.cc)
# GCC vectorises loops of unknown length only from -O3.
target_compile_options(hadal_backend PRIVATE $<$<CONFIG:Release>:-O3>)
# Highway reads this source once for each instruction set.
set_source_files_properties(cpu/kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(blocks)
add_subdirectory(experts)
if(HADAL_WITH_CUDA OR HADAL_WITH_HIP OR HADAL_EMULATE_GPU)
  add_subdirectory(gpu)
  target_link_libraries(hadal_backend INTERFACE hadal_gpu)
  set_source_files_properties(create.cc PROPERTIES COMPILE_DEFINITIONS HADAL_WITH_GPU)
endif()

add_subdirectory(suite)
hadal_tests(backend hadal_suite hadal_experts)
