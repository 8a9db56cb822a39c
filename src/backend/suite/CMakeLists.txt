hadal_library(suite PUBLIC hadal_backend
  UNOPTIMISED attention.cc engram.cc feed_forward.cc linear.cc rows.cc sampling.cc shared_entries.cc)
# Here kF32 and kBf16 are formats of caches, and in the other cases formats of weights.
set_source_files_properties(attention.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
