hadal_library(engine PUBLIC hadal_model hadal_cache hadal_backend)
hadal_tests(engine hadal_engine)
