# The block formats' layout, and the CPU's products with it.
hadal_library(blocks PUBLIC hadal_checkpoint EXCEPT avx2.cc avx512.cc)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_sources(hadal_blocks PRIVATE avx2.cc avx512.cc)
  set_source_files_properties(avx2.cc PROPERTIES COMPILE_OPTIONS "-O3;-mavx2;-mfma;-mf16c")
  set_source_files_properties(avx512.cc PROPERTIES COMPILE_OPTIONS
    "-O3;-mfma;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vbmi;-mavx512vnni")
endif()
target_compile_options(hadal_blocks PRIVATE -ffp-contract=fast)
