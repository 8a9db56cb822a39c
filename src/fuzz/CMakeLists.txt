# One libFuzzer program for each *_fuzz.cc, built by the target `fuzzers`. Under Clang's address
# sanitizer the parsers report their coverage. Other builds only link libFuzzer, which then mutates
# the seeds blindly.
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND HADAL_SANITIZE MATCHES address)
  foreach(layer base checkpoint model text server)
    target_compile_options(hadal_${layer} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
  set(libfuzzer -fsanitize=fuzzer)
else()
  file(GLOB libfuzzer CONFIGURE_DEPENDS
    /usr/lib/llvm-19/lib/clang/19/lib/linux/libclang_rt.fuzzer-${CMAKE_SYSTEM_PROCESSOR}.a)
  add_compile_options(-O0)
endif()

add_library(hadal_fuzz OBJECT EXCLUDE_FROM_ALL entry_points.cc input.cc)
target_link_libraries(hadal_fuzz PUBLIC hadal_base ${libfuzzer})
add_custom_target(fuzzers)

# hadal_fuzzer(NAME LAYER sources...)
function(hadal_fuzzer name layer)
  add_executable(${name}_fuzz EXCLUDE_FROM_ALL ${name}_fuzz.cc ${ARGN})
  target_link_libraries(${name}_fuzz PRIVATE hadal_fuzz hadal_${layer})
  add_dependencies(fuzzers ${name}_fuzz)
endfunction()

add_library(fuzz_vocabularies OBJECT EXCLUDE_FROM_ALL ../text/testing/vocabularies.cc)
target_link_libraries(fuzz_vocabularies PRIVATE hadal_base)
set_target_properties(fuzz_vocabularies PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

hadal_fuzzer(checkpoint checkpoint)
hadal_fuzzer(config engine)
hadal_fuzzer(encoder text $<TARGET_OBJECTS:fuzz_vocabularies>)
hadal_fuzzer(gguf model)
target_link_libraries(gguf_fuzz PRIVATE hadal_text)
hadal_fuzzer(output text $<TARGET_OBJECTS:fuzz_vocabularies>)
hadal_fuzzer(request server)
hadal_fuzzer(tokenizer text)
