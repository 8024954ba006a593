FROM python:3.15-slim AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/turnout && /opt/turnout/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.15-slim
RUN useradd --uid 1000 --create-home turnout
COPY --from=build /opt/turnout /opt/turnout
ENV PATH=/opt/turnout/bin:$PATH PYTHONUNBUFFERED=1 TURNOUT_HTTP_PORT=9464 XDG_CACHE_HOME=/opt/cache
# Fill the price cache now: the containers run on a read-only file system.
RUN turnout explain hi >/dev/null && chmod -R a+rX /opt/cache
USER 1000
WORKDIR /home/turnout
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD python -c "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:$TURNOUT_HTTP_PORT/healthz')"
ENTRYPOINT ["turnout"]
CMD ["worker"]
