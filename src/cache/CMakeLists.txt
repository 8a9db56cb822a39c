hadal_library(cache PUBLIC hadal_base)
