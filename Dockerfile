# Any Debian-based image with Python 3.11+ will do.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ make
RUN python3 -m venv /opt/primserve
COPY pyproject.toml CMakeLists.txt README.md LICENSE /source/
COPY native /source/native
COPY service /source/service
# The hash that /version reports: --build-arg PRIMSERVE_COMMIT=$(git rev-parse HEAD)
ARG PRIMSERVE_COMMIT=unknown
RUN /opt/primserve/bin/pip install --no-cache-dir --no-compile "/source[grpc,otel]"
# NumPy ships its own tests, which come to 17 MB with their bytecode.
RUN find /opt/primserve/lib -path '*/numpy/*' -name tests -prune -exec rm -r {} +
# A layer rounds the files' times, which would make any bytecode that depends on them stale.
RUN python3 -m compileall -q -f --invalidation-mode unchecked-hash /opt/primserve/lib

FROM ${BASE}
# The home folder holds what hf:// downloads. A new volume takes its owner from its mount point.
RUN groupadd --gid 10001 primserve && useradd --uid 10001 --gid 10001 --create-home primserve \
    && install -d -o 10001 -g 10001 /uploads
# A base without the standard library's bytecode would compile it anew at each start.
RUN python3 -m compileall -q -x '/(tests?|site-packages)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/primserve /opt/primserve
COPY --chown=10001:10001 models /models
ENV PATH=/opt/primserve/bin:$PATH HOME=/home/primserve PRIMSERVE_HOST=0.0.0.0
USER 10001:10001
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --start-period=60s CMD ["python3", "-c", "import os, http.client as h, ssl; \
port = int(os.environ.get('PRIMSERVE_PORT', 8000)); \
c = h.HTTPSConnection('127.0.0.1', port, context=ssl._create_unverified_context()) \
if os.environ.get('PRIMSERVE_TLS_CERT') else h.HTTPConnection('127.0.0.1', port); \
c.request('GET', '/v2/health/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["primserve"]
CMD ["serve", "/models"]
