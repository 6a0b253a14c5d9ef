# 25.08 or later: onnxruntime-gpu needs CUDA 13.
ARG TRITON_TAG=26.09-py3
ARG BASE_IMAGE=nvcr.io/nvidia/tritonserver:${TRITON_TAG}
FROM ${BASE_IMAGE}

# "cuda" serves on a GPU or a CPU. "cpu" leaves out torch, the GPU kernels' compiler and CUDA wheels.
ARG DEVICE=cuda

# NVIDIA's image points this at DALI's packages, which would come before ours. The Python backend
# garbles tensors if one of them is NumPy 2.
ENV PYTHONPATH=
ENV ORT_DISABLE_TELEMETRY=1

# The GPU kernel compiler builds a small C launcher on first use. Versions follow the base image.
# hadolint ignore=DL3008
RUN case "${DEVICE}" in \
      cpu) ;; \
      cuda) apt-get update \
         && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
         && rm -rf /var/lib/apt/lists/* ;; \
      *) echo "DEVICE must be cuda or cpu, not ${DEVICE}" >&2; exit 1 ;; \
    esac \
 && command -v tritonserver

# A virtual environment keeps the locked packages apart from the image's. TORCH_VERSION replaces
# the locked torch, and with it the packages that torch pins.
ARG TORCH_VERSION=
RUN --mount=type=bind,source=locks,target=/locks \
    python3 -m venv --without-pip /opt/ctrserve \
 && python3 -m pip --python /opt/ctrserve/bin/python3 install --no-cache-dir \
      --no-deps --only-binary :all: --requirement "/locks/${DEVICE}.txt" \
 && if [ "${DEVICE}" = cuda ] && [ -n "${TORCH_VERSION}" ]; then \
      python3 -m pip --python /opt/ctrserve/bin/python3 install --no-cache-dir \
        "torch==${TORCH_VERSION}"; \
    fi \
 && python3 -m pip --python /opt/ctrserve/bin/python3 check \
 && /opt/ctrserve/bin/python3 -c "import numpy; assert numpy.__version__.startswith('1.')"

RUN --mount=type=bind,target=/source \
    python3 -m venv --without-pip /tmp/build \
 && python3 -m pip --python /tmp/build/bin/python3 install --no-cache-dir \
      --no-deps --only-binary :all: --requirement /source/locks/build.txt \
 && python3 -m pip --python /tmp/build/bin/python3 wheel --no-cache-dir \
      --no-deps --no-build-isolation --wheel-dir /tmp/build /source \
 && python3 -m pip --python /opt/ctrserve/bin/python3 install --no-cache-dir \
      --no-deps /tmp/build/ctrserve-*.whl \
 && rm -r /tmp/build

# A server starts from a copy of these CPU kernels, if its processor can run them.
ENV CTRSERVE_KERNELS=/opt/ctrserve/kernels
RUN export NUMBA_CACHE_DIR="${CTRSERVE_KERNELS}" \
 && /opt/ctrserve/bin/python3 -I -m embedding_backend.precompile \
 && /opt/ctrserve/bin/python3 -I -m serving.compiler.library

# Triton's Python backend takes its packages from the first python3 on PATH.
ENV PATH=/opt/ctrserve/bin:${PATH}
# Only /tmp and /dev/shm are written to, so the root file system can be read-only.
ENV HOME=/tmp
ENV TMPDIR=/tmp
ENV NUMBA_CACHE_DIR=/tmp/numba
ENV TRITON_CACHE_DIR=/tmp/triton
ENV CTRSERVE_STATUS_DIR=/tmp/status

USER 1000:1000
WORKDIR /tmp
EXPOSE 8000 8001 8002
HEALTHCHECK --start-period=30m --timeout=40s CMD ["python3", "-m", "serving.deploy.probe", "ready"]
ENTRYPOINT ["ctrserve", "serve"]
CMD ["/models", "--host=0.0.0.0"]
