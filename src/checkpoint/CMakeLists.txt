hadal_library(checkpoint PUBLIC hadal_base)
hadal_tests(checkpoint hadal_checkpoint)
