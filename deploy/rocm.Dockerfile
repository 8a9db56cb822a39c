# Untested: this image has never been built, and the HIP back end has never run. From the root of
# the repository:
#   docker build -f deploy/rocm.Dockerfile -t hadal:rocm .
ARG ROCM=6.4.3

FROM rocm/dev-ubuntu-24.04:${ROCM} AS build
WORKDIR /src
# In a layer of their own, which a change to the sources does not rebuild.
COPY scripts/install-packages.sh scripts/
RUN apt-get update && apt-get install --yes --no-install-recommends make && \
    scripts/install-packages.sh build && scripts/install-packages.sh package
COPY . .
RUN make package CMAKE_FLAGS="-DHADAL_HIP=ON -DHADAL_TESTS=OFF"

# Only a model on several GPUs needs RCCL. Run such a model with --shm-size 2g.
FROM rocm/dev-ubuntu-24.04:${ROCM}
# The package names the libraries that the program is linked with, so apt installs them too.
RUN --mount=from=build,source=/src/build/packages,target=/packages \
    apt-get update && apt-get install --yes ca-certificates rccl /packages/hadal_*.deb && \
    rm -rf /var/lib/apt/lists/* && install --directory --owner 1000 /models
USER 1000
ENV HF_HOME=/models HADAL_CACHE=/models/hadal
EXPOSE 30000
ENTRYPOINT ["hadal", "serve", "--host", "0.0.0.0"]
CMD ["/usr/share/hadal/examples/toy-v4"]
