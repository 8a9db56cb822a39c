# The host's side of experts in host memory. It needs no GPU, so it is tested everywhere.
hadal_library(experts PUBLIC hadal_checkpoint)
target_sources(hadal_experts PRIVATE ../packed_layout.cc)
target_compile_options(hadal_experts PRIVATE $<$<CONFIG:Release>:-O3>)
# Wide vectors are passed only within products.cc.
set_source_files_properties(products.cc PROPERTIES COMPILE_OPTIONS -Wno-psabi)
