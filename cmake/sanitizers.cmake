# Sanitizer builds. docs/contributing.md describes them.

set(HADAL_SANITIZE "" CACHE STRING "Sanitizers for -fsanitize, such as address,undefined or thread")

if(HADAL_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only")
  add_compile_options(-fsanitize=${HADAL_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${HADAL_SANITIZE})
  # The sanitizers miss an index that is past a container's size but within its allocation.
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
endif()
