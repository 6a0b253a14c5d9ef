# 25.08 or later: onnxruntime-gpu needs CUDA 13.
ARG TRITON_TAG=26.09-py3
FROM nvcr.io/nvidia/tritonserver:${TRITON_TAG}

# The GPU kernel compiler builds a small C launcher on first use. Versions follow the base image.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
 && rm -rf /var/lib/apt/lists/*

# A virtual environment keeps these packages apart from the image's. The nvidia-pytriton wheel goes
# again, so that the image's tritonserver is the only one. The backend garbles tensors on NumPy 2.
ARG TORCH_VERSION=2.13.0
RUN --mount=type=bind,target=/source \
    python3 -m venv --without-pip /opt/ctrserve \
 && python3 -m pip --python /opt/ctrserve/bin/python3 install --no-cache-dir \
      "torch==${TORCH_VERSION}" "/source[loadtest,s3,valkey]" \
 && python3 -m pip --python /opt/ctrserve/bin/python3 uninstall --yes nvidia-pytriton \
 && /opt/ctrserve/bin/python3 -c "import numpy; assert numpy.__version__.startswith('1.')" \
 && command -v tritonserver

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
