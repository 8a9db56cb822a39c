# What the wheel holds beside python/hadal: the extension module, and the program itself.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOMINSIZE module.cc messages.cc)
target_link_libraries(_native PRIVATE hadal_library hadal_cli)
# These only pass requests on, and take long to optimise.
target_compile_options(_native PRIVATE -O0)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(nanobind-static PRIVATE -O0)
# Other modules of the process may hold their own XGrammar or CUDA runtime.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_native PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS _native LIBRARY DESTINATION hadal COMPONENT wheel)
install(TARGETS hadal RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT wheel)
