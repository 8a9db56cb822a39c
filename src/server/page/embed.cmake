# Writes the page, with its style and script inlined, as a C++ string for chat_page.cc. That happens
# while configuring, so that clang-tidy finds it before anything is built.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  page/chat.css page/chat.html page/chat.js)
file(READ page/chat.css CHAT_CSS)
file(READ page/chat.js CHAT_JS)
file(READ page/chat.html page)
string(CONFIGURE "${page}" page @ONLY)
file(CONFIGURE OUTPUT chat_page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
set_source_files_properties(chat_page.cc PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
