find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)

hadal_library(model PUBLIC hadal_backend PRIVATE ${PCRE2_LIBRARY}
  FOLDERS config drafters layers weights)
hadal_tests(model hadal_model)
