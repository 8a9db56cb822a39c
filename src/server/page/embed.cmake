# Writes the page, with its style and scripts inlined, as a C++ string for chat_page.cc. That happens
# while configuring, so that clang-tidy finds it before anything is built.

# Appends each file to the variable `script`.
function(hadal_append_scripts)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  foreach(path ${ARGN})
    file(READ ${path} content)
    string(APPEND script "${content}\n;")
  endforeach()
  set(script "${script}" PARENT_SCOPE)
endfunction()

# The libraries are the distribution's, or those that npm has put under HADAL_NODE_MODULES.
set(HADAL_NODE_MODULES "" CACHE PATH "A folder with marked 4, dompurify, prismjs and katex")
function(hadal_find_script result package)
  find_file(${result} NAMES ${ARGN} HINTS ${HADAL_NODE_MODULES}
    PATHS /usr/share/javascript /usr/share/nodejs NO_DEFAULT_PATH)
  if(NOT ${result})
    message(FATAL_ERROR "The chat page needs the package ${package}; see docs/install.md")
  endif()
endfunction()

hadal_find_script(HADAL_MARKED libjs-marked marked/marked.min.js)
hadal_find_script(HADAL_DOMPURIFY node-dompurify dompurify/dist/purify.min.js)
hadal_find_script(HADAL_KATEX libjs-katex katex/katex.min.js katex/dist/katex.min.js)
hadal_find_script(HADAL_PRISM node-prismjs prismjs/components)

# A language follows those that it extends.
set(prism_parts core markup css clike javascript typescript jsx tsx c cpp csharp java kotlin go rust
  swift python ruby lua r bash powershell sql json yaml toml ini diff docker makefile cmake)
list(TRANSFORM prism_parts REPLACE ".+" "${HADAL_PRISM}/prism-\\0.min.js")
set(script "")
hadal_append_scripts(${HADAL_MARKED} ${HADAL_DOMPURIFY} ${HADAL_KATEX} ${prism_parts})
string(REGEX REPLACE "\n//# sourceMappingURL=[^\n]*" "" script "${script}")

set(own_parts elements api store markdown images turn chat)
list(TRANSFORM own_parts REPLACE ".+" "${CMAKE_CURRENT_LIST_DIR}/\\0.js")
string(APPEND script "(() => {\n\"use strict\";\n")
hadal_append_scripts(${own_parts})
string(APPEND script "})();\n")
# In the libraries' strings and patterns, these would end the script's element or hide its end.
string(REGEX REPLACE "<(!--|/script)" "\\\\x3C\\1" script "${script}")

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/chat.css page/chat.html)
file(READ page/chat.css CHAT_CSS)
file(READ page/chat.html page)
string(CONFIGURE "${page}" page @ONLY)
file(CONFIGURE OUTPUT chat_page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
# KaTeX's patterns hold Unicode's marks of direction.
set_source_files_properties(chat_page.cc PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-bidi-chars>)
