hadal_library(suite PUBLIC hadal_backend)
# The cases only describe work, and take several times longer to optimise than to run.
set_source_files_properties(attention.cc feed_forward.cc linear.cc rows.cc sampling.cc
  PROPERTIES COMPILE_OPTIONS -O0)
