set(portable core rows gemm attention indexer sampling offload)

# Adds the kernels in the folders of this name, compiled only for the chips that match PATTERN.
function(hadal_add_chip_kernels name pattern)
  set(chips ${CMAKE_CUDA_ARCHITECTURES})
  list(FILTER chips INCLUDE REGEX ${pattern})
  if(NOT chips)
    return()
  endif()
  file(GLOB sources CONFIGURE_DEPENDS */${name}/*.cc */${name}/*.cu)
  hadal_keep_kernels_apart(${sources})
  add_library(hadal_${name} OBJECT ${sources})
  set_target_properties(hadal_${name} PROPERTIES CUDA_ARCHITECTURES "${chips}")
  target_link_libraries(hadal_${name} PRIVATE hadal_checkpoint hadal_experts CUDA::cudart_static)
  target_sources(hadal_cuda PRIVATE $<TARGET_OBJECTS:hadal_${name}>)
  string(TOUPPER ${name} macro)
  target_compile_definitions(hadal_cuda PRIVATE $<$<COMPILE_LANGUAGE:CXX>:HADAL_WITH_${macro}>)
endfunction()

if(HADAL_WITH_CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
  # The static runtime opens the driver on first use, so the program starts without one.
  hadal_library(cuda
    PUBLIC hadal_checkpoint PRIVATE hadal_experts CUDA::cudart_static FOLDERS ${portable} nvidia gemm/sm89)
  hadal_add_chip_kernels(sm90 "^90a")
  hadal_add_chip_kernels(sm120 "^(90a|12)") # Hopper can stand in for it.
endif()

if(HADAL_WITH_HIP)
  hadal_sources(sources ${portable} amd gemm/cdna)
  hadal_hip_library(hadal_hip ${sources})
  # Alone it is quick for clang-tidy, which has seen the other sources in the CUDA build.
  set_source_files_properties(amd/runtime.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(hadal_hip PUBLIC hadal_checkpoint PRIVATE hadal_experts)
endif()

if(HADAL_EMULATE_GPU)
  # Clang, because GCC cannot put a template's variables in a section, as __shared__ does here.
  find_program(HADAL_EMULATION_COMPILER NAMES clang++-19 clang++ REQUIRED)
  find_library(HADAL_BOOST_CONTEXT boost_context REQUIRED)
  hadal_sources(sources ${portable} emulated gemm/sm89 gemm/cdna)
  set(flags -x c++ -O1 -fno-unroll-loops -Wno-unknown-pragmas -DHADAL_EMULATED
    -fsanitize=alignment,array-bounds -fno-sanitize-recover=all)
  add_library(hadal_emulated STATIC)
  hadal_add_clang_sources(hadal_emulated ${HADAL_EMULATION_COMPILER} FLAGS ${flags} SOURCES ${sources})
  target_compile_definitions(hadal_emulated PRIVATE HADAL_EMULATED)
  target_link_libraries(hadal_emulated PUBLIC hadal_checkpoint
    PRIVATE hadal_experts ${HADAL_BOOST_CONTEXT} -fsanitize=alignment)
  if(HADAL_TESTS)
    add_executable(emulation_test)
    hadal_add_clang_sources(emulation_test ${HADAL_EMULATION_COMPILER} FLAGS ${flags}
      SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/emulated/faults_test.cu
        ${CMAKE_CURRENT_SOURCE_DIR}/emulated/tables_test.cu)
    set_target_properties(emulation_test PROPERTIES LINKER_LANGUAGE CXX)
    target_link_libraries(emulation_test PRIVATE hadal_emulated GTest::gtest_main)
  endif()
endif()

# A program gets CUDA if that is built, unless its property HADAL_PREFERS_HIP is set.
add_library(hadal_gpu INTERFACE)
if(HADAL_WITH_CUDA)
  target_link_libraries(hadal_gpu INTERFACE $<INSTALL_INTERFACE:hadal_cuda>
    $<BUILD_INTERFACE:$<IF:$<BOOL:$<TARGET_PROPERTY:HADAL_PREFERS_HIP>>,hadal_hip,hadal_cuda>>)
elseif(HADAL_EMULATE_GPU)
  target_link_libraries(hadal_gpu INTERFACE hadal_emulated)
else()
  target_link_libraries(hadal_gpu INTERFACE hadal_hip)
endif()
