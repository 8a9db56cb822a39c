find_package(Boost 1.74 REQUIRED CONFIG)

hadal_library(server PUBLIC hadal_engine hadal_image hadal_text
  PRIVATE $<BUILD_INTERFACE:Boost::headers> FOLDERS routes)
target_compile_definitions(hadal_server PUBLIC HADAL_VERSION="${PROJECT_VERSION}")
# Having a definition of their own also keeps these, and so Boost, out of the unit of the rest.
set_source_files_properties(http.cc http_parser.cc PROPERTIES COMPILE_DEFINITIONS BOOST_ASIO_NO_DEPRECATED)
include(page/embed.cmake)
hadal_tests(server hadal_server)
