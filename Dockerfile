FROM python:3.12-slim

COPY pyproject.toml README.md /src/
COPY tdstream /src/tdstream
RUN pip install --no-cache-dir "/src[gym]" && rm -r /src \
    && useradd --create-home tdstream \
    && install -d -o tdstream /home/tdstream/.cache

USER tdstream
WORKDIR /home/tdstream
COPY specs specs
COPY workers workers
# The installed package is read-only to this user, so compiled kernels are kept here.
ENV NUMBA_CACHE_DIR=/home/tdstream/.cache/numba PYTHONUNBUFFERED=1

ENTRYPOINT ["tdstream"]
CMD ["--help"]
