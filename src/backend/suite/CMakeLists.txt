hadal_library(suite PUBLIC hadal_backend
  UNOPTIMISED attention.cc feed_forward.cc linear.cc rows.cc sampling.cc)
