# From the top of the checkout: docker build -f deploy/Dockerfile -t onggi:0.2.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock README.md ./
COPY src src
RUN cargo build --locked --release
COPY deploy/rootfs deploy/
RUN deploy/rootfs target/release/onggi /rootfs

FROM scratch
COPY --from=build /rootfs /
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["onggi"]
