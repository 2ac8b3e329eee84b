FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

# NVIDIA's container toolkit brings NVML, which needs glibc.
FROM debian:bookworm-slim
COPY --from=build /source/target/release/tightknit /usr/local/bin/tightknit
USER 65532:65532
ENTRYPOINT ["tightknit"]
