hadal_library(engine PUBLIC hadal_model hadal_cache hadal_backend PRIVATE ${CMAKE_DL_LIBS}
  FOLDERS ranks run schedule transfer)
set_source_files_properties(ranks/peers.cc PROPERTIES
  COMPILE_DEFINITIONS HADAL_VERSION="${PROJECT_VERSION}")
hadal_tests(engine hadal_engine)
if(TARGET engine_test)
  target_sources(engine_test PRIVATE ../model/testing/tiny_config.cc)
endif()
