# The server, with a Vulkan loader and Mesa's drivers. docs/install.md says how to run it.
FROM rust:1.95-trixie AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /installed

FROM debian:trixie-slim
# NVIDIA's toolkit brings that maker's driver from the host, but not libEGL and libXext, without which it does not start.
# A first process ignores signals that it has no handler for, so only tini lets a download or a load be stopped.
# Debian keeps only the latest version of a package, so a pinned one would soon be gone.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libegl1 libvulkan1 libxext6 mesa-vulkan-drivers tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --create-home redraft \
    && install -d -o redraft -g redraft /models
COPY --from=build /installed/bin/redraft /usr/local/bin/
COPY deploy/container-start /usr/local/bin/
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/redraft/

# Downloads, quantised matrices and compiled kernels all go under the user's cache.
ENV XDG_CACHE_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility
USER 1000:1000
WORKDIR /models
VOLUME /models
EXPOSE 8080
ENTRYPOINT ["tini", "--", "container-start"]
