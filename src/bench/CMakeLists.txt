hadal_library(bench PUBLIC hadal_engine PRIVATE hadal_suite FOLDERS kernels)

foreach(bench grammar_bench tokenizer_bench)
  add_executable(${bench} EXCLUDE_FROM_ALL text/${bench}.cc)
  target_link_libraries(${bench} PRIVATE hadal_text)
endforeach()

add_subdirectory(served)
