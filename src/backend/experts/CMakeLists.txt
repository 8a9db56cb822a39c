# The host's side of the expert store. It needs no GPU, so it is tested everywhere.
find_package(PkgConfig REQUIRED)
pkg_check_modules(NUMA REQUIRED IMPORTED_TARGET GLOBAL numa)

hadal_library(experts PUBLIC hadal_blocks PRIVATE PkgConfig::NUMA)
target_sources(hadal_experts PRIVATE ../packed_layout.cc)
# Wide vectors are passed only within products.cc.
target_compile_options(hadal_experts PRIVATE $<$<CONFIG:Release>:-O3> -Wno-psabi)
