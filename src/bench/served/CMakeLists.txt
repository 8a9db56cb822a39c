# The benchmarks that measure a server from outside, as its clients see it.
