# The image that cluster jobs run in: docker build -t fieldcut:0.1.0 .
# torch's wheel brings its own CUDA libraries, so the machines need only NVIDIA's driver and container runtime.
FROM python:3.11-slim
COPY . /source
RUN pip install --no-cache-dir "/source[cuda,classical,onnx,tensorboard]" && rm -rf /source
WORKDIR /work
CMD ["fieldcut", "--help"]
